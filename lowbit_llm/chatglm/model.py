"""ChatGLM on transformers' GLM classes."""

import copy
from typing import Any

from transformers import AutoConfig, GlmForCausalLM

from ..checkpoints.files import read_checkpoint
from ..checkpoints.foreign import generation_config_of
from ..checkpoints.origin import hub_options
from ..loading.in_memory import optimize_model
from ..nn.sources import Source
from ..quantize.request import current_request
from .config import ChatGLMConfig
from .dialects import GLM4Dialect
from .methods import ChatGLM2Methods, ChatGLM3Methods
from .weights import native_state


class ChatGLMForConditionalGeneration(GlmForCausalLM):
    """An instance is of the subclass for its config's generation, which has that one's methods."""

    config_class = ChatGLMConfig

    def __init__(self, config: ChatGLMConfig) -> None:
        self.__class__ = _BY_GENERATION[config.chatglm_generation]
        super().__init__(config)

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: Any, *args: Any, config: Any = None, **kwargs: Any
    ) -> Any:
        source = str(pretrained_model_name_or_path or config.name_or_path)
        config = copy.deepcopy(config) or AutoConfig.from_pretrained(source, **hub_options(kwargs))
        if config.original_layout is None:
            return super().from_pretrained(
                pretrained_model_name_or_path, *args, config=config, **kwargs
            )

        stored = kwargs.pop("state_dict", None) or read_checkpoint(source, kwargs)
        state, request = native_state(stored, config, source), current_request.get()
        if request is not None:
            request.tensors = state
        elif kwargs.get("quantization_config") is None:
            state = {n: t.materialize() if isinstance(t, Source) else t for n, t in state.items()}
        config.original_layout = None
        if kwargs.get("generation_config") is None:
            kwargs["generation_config"] = generation_config_of(source, config, kwargs)
        loaded = super().from_pretrained(None, *args, config=config, state_dict=state, **kwargs)
        model = loaded[0] if kwargs.get("output_loading_info") else loaded
        model.name_or_path = model.config.name_or_path = source
        return loaded

    def quantize(self, bits: int, *, tokenizer: Any = None) -> Any:
        """Converts this float model to 4 or 8 bits, in place, and returns it."""
        if bits not in (0, 4, 8):
            raise ValueError(f"bits must be 4 or 8, or 0 for no change, not {bits!r}.")
        if bits == 0:
            return self
        return optimize_model(self, "int4" if bits == 4 else "sym_int8", tokenizer=tokenizer)


class ChatGLM2ForConditionalGeneration(ChatGLM2Methods, ChatGLMForConditionalGeneration): ...


class ChatGLM3ForConditionalGeneration(ChatGLM3Methods, ChatGLMForConditionalGeneration): ...


class ChatGLM4ForConditionalGeneration(ChatGLM3Methods, ChatGLMForConditionalGeneration):
    chat_dialect = GLM4Dialect


_BY_GENERATION: dict[int, type[ChatGLMForConditionalGeneration]] = {
    2: ChatGLM2ForConditionalGeneration,
    3: ChatGLM3ForConditionalGeneration,
    4: ChatGLM4ForConditionalGeneration,
}
