"""HuggingFacePipeline, with constructors that load in low bits."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import transformers
from langchain_core.outputs import GenerationChunk
from langchain_huggingface import HuggingFacePipeline

from lowbit_llm.compat.loaders import load_with_tokenizer

__all__ = ["TransformersLLM", "TransformersPipelineLLM"]

_GENERATION_OPTIONS = vars(transformers.GenerationConfig()).keys()


def _take_generation_options(options: dict[str, Any]) -> dict[str, Any]:
    taken = {name: options.pop(name) for name in options.keys() & _GENERATION_OPTIONS}
    if taken.get("temperature") == 0:
        taken |= {"temperature": None, "do_sample": False}
    return taken


def _for_pipeline(kwargs: dict[str, Any]) -> dict[str, Any]:
    """BigDL's programs pass options of `generate` with a call, where the base class drops them."""
    given = _take_generation_options(kwargs)
    return kwargs | {"pipeline_kwargs": given | kwargs.get("pipeline_kwargs", {})}


def _before_stop(text: str, stop: list[str]) -> str:
    return text[: min((text.index(each) for each in stop if each in text), default=None)]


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
        generation = _take_generation_options(options)
        model, tokenizer = load_with_tokenizer(model_id, tokenizer_id, device_map, options)
        generation |= {"return_full_text": False} | (pipeline_kwargs or {})
        pipeline = transformers.pipeline(task, model, tokenizer=tokenizer, **generation)
        return cls(pipeline=pipeline, model_id=model_id, **kwargs)

    from_model_id_low_bit = from_model_id

    def _generate(
        self, prompts: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> Any:
        result = super()._generate(prompts, None, run_manager, **_for_pipeline(kwargs))
        for [generation] in result.generations:
            generation.text = _before_stop(generation.text, stop or [])
        return result

    def _stream(
        self, prompt: str, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> Iterator[GenerationChunk]:
        # The base class stops only at strings that are one token, and sends those too.
        vocabulary = self.pipeline.tokenizer.get_vocab() if stop else {}
        tokens = [each for each in stop or [] if each in vocabulary]
        chunks = super()._stream(prompt, tokens, None, **_for_pipeline(kwargs))
        text, sent, held = "", 0, max(map(len, stop or [" "])) - 1
        # The last characters wait, since they may begin a stop string.
        for chunk in chain(chunks, [None]):
            text += chunk.text if chunk else ""
            end = min(len(_before_stop(text, stop or [])), len(text) - (held if chunk else 0))
            if end > sent:
                piece, sent = GenerationChunk(text=text[sent:end]), end
                if run_manager:
                    run_manager.on_llm_new_token(piece.text, chunk=piece)
                yield piece


class TransformersPipelineLLM(TransformersLLM):
    @classmethod
    def from_model_id(cls, model_id: str, task: str = "text-generation", **kwargs: Any) -> Any:  # type: ignore[override]
        return super().from_model_id(model_id, task=task, **kwargs)
