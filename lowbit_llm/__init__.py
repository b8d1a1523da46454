"""Run transformers models in 4 bits on a CPU by changing one import."""

from pathlib import Path as _Path

from .loading.gc_pause import gc_paused as _gc_paused

with _gc_paused():
    from .chat.conversation import Chat
    from .chat.generate_many import generate_many
    from .chatglm import register as _register_chatglm
    from .compat.loaders import optimize_model
    from .compat.patching import llm_convert, llm_patch, llm_unpatch
    from .loading.auto import (
        AutoModel,
        AutoModelForCausalLM,
        AutoModelForImageTextToText,
        AutoModelForMaskedLM,
        AutoModelForMultipleChoice,
        AutoModelForNextSentencePrediction,
        AutoModelForQuestionAnswering,
        AutoModelForSeq2SeqLM,
        AutoModelForSequenceClassification,
        AutoModelForSpeechSeq2Seq,
        AutoModelForTokenClassification,
    )
    from .loading.explain import explain
    from .loading.tokenizer import AutoTokenizer
    from .nn.cache_argument import keep_old_name_quiet as _keep_old_name_quiet
    from .quantize.config import LowBitConfig
    from .quantize.dequantize import dequantize
    from .quantize.merge_lora import merge_adapter
    from .verify.run import verify

__version__ = "0.1.0"

__all__ = [
    "AutoModel",
    "AutoModelForCausalLM",
    "AutoModelForImageTextToText",
    "AutoModelForMaskedLM",
    "AutoModelForMultipleChoice",
    "AutoModelForNextSentencePrediction",
    "AutoModelForQuestionAnswering",
    "AutoModelForSeq2SeqLM",
    "AutoModelForSequenceClassification",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForTokenClassification",
    "AutoTokenizer",
    "Chat",
    "LowBitConfig",
    "dequantize",
    "explain",
    "generate_many",
    "llm_convert",
    "llm_patch",
    "llm_unpatch",
    "merge_adapter",
    "optimize_model",
    "verify",
]

__path__.append(str(_Path(__file__).parent / "compat" / "bigdl"))
_keep_old_name_quiet()
_register_chatglm()
