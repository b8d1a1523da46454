"""ChatGLM2, ChatGLM3 and GLM-4-9B in their original layouts, without running their code."""

import transformers

from .config import ChatGLMConfig
from .model import ChatGLMForConditionalGeneration
from .tokenizers import ChatGLM4Tokenizer, ChatGLMTokenizer

_AUTO_MODELS = ("AutoModel", "AutoModelForCausalLM", "AutoModelForSeq2SeqLM")


def register() -> None:
    """Makes transformers' Auto classes prefer these classes to a folder's own code."""
    transformers.AutoConfig.register("chatglm", ChatGLMConfig)
    for name in _AUTO_MODELS:
        getattr(transformers, name).register(ChatGLMConfig, ChatGLMForConditionalGeneration)
    for tokenizer in (ChatGLMTokenizer, ChatGLM4Tokenizer):
        # Found by class name. Registered for ChatGLMConfig itself, it would lose to the folder's.
        unused = type(f"{tokenizer.__name__}Key", (transformers.PreTrainedConfig,), {})
        transformers.AutoTokenizer.register(unused, tokenizer)
