"""HuggingFaceLLM, with constructors that load in low bits."""

from typing import Any

from llama_index.llms.huggingface import HuggingFaceLLM

from lowbit_llm.compat.loaders import load_with_tokenizer

__all__ = ["IpexLLM"]


class IpexLLM(HuggingFaceLLM):
    @classmethod
    def from_model_id(
        cls,
        model_name: str,
        tokenizer_name: str | None = None,
        device_map: Any = "cpu",
        model_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        options = dict(model_kwargs or {})
        options |= {n: kwargs.pop(n) for n in kwargs.keys() & {"load_in_4bit", "load_in_low_bit"}}
        model, tokenizer = load_with_tokenizer(model_name, tokenizer_name, device_map, options)
        names = {"model_name": model_name, "tokenizer_name": tokenizer_name or model_name}
        return cls(model=model, tokenizer=tokenizer, **names, **kwargs)

    from_model_id_low_bit = from_model_id
