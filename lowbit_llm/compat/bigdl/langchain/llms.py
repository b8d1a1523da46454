"""HuggingFacePipeline, with constructors that load in low bits."""

from typing import Any

import transformers
from langchain_huggingface import HuggingFacePipeline

from lowbit_llm.compat.loaders import load_with_tokenizer

__all__ = ["TransformersLLM", "TransformersPipelineLLM"]

_GENERATION_OPTIONS = vars(transformers.GenerationConfig()).keys()


class TransformersLLM(HuggingFacePipeline):
    @classmethod
    def from_model_id(  # type: ignore[override]
        cls,
        model_id: str,
        model_kwargs: dict[str, Any] | None = None,
        device_map: Any = "cpu",
        tokenizer_id: str | None = None,
        *,
        task: str = "text-generation",
        pipeline_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """BigDL's programs put options of `generate` into `model_kwargs` too."""
        options = dict(model_kwargs or {})
        generation = {name: options.pop(name) for name in options.keys() & _GENERATION_OPTIONS}
        if generation.get("temperature") == 0:
            generation |= {"temperature": None, "do_sample": False}
        model, tokenizer = load_with_tokenizer(model_id, tokenizer_id, device_map, options)
        generation |= {"return_full_text": False} | (pipeline_kwargs or {})
        pipeline = transformers.pipeline(task, model, tokenizer=tokenizer, **generation)
        return cls(pipeline=pipeline, model_id=model_id, **kwargs)

    from_model_id_low_bit = from_model_id

    def _generate(
        self, prompts: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> Any:
        """They also pass such options with each call, where the base class would drop them."""
        given = {name: kwargs.pop(name) for name in kwargs.keys() & _GENERATION_OPTIONS}
        kwargs["pipeline_kwargs"] = given | kwargs.get("pipeline_kwargs", {})
        return super()._generate(prompts, stop, run_manager, **kwargs)


class TransformersPipelineLLM(TransformersLLM):
    @classmethod
    def from_model_id(cls, model_id: str, task: str = "text-generation", **kwargs: Any) -> Any:  # type: ignore[override]
        return super().from_model_id(model_id, task=task, **kwargs)
