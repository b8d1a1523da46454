"""Run transformers models in 4 bits on a CPU by changing one import."""

from pathlib import Path as _Path

from .collector import collector_paused as _collector_paused

with _collector_paused():
    from .adapters import merge_adapter
    from .auto import (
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
    from .batching.many import generate_many
    from .chat.conversation import Chat
    from .chatglm import register as _register_chatglm
    from .compat.loaders import optimize_model
    from .compat.patching import llm_convert, llm_patch, llm_unpatch
    from .nn.cache_argument import keep_old_name_quiet as _keep_old_name_quiet
    from .quantize.config import LowBitConfig
    from .quantize.dequantize import dequantize
    from .report import explain
    from .tokenizer import AutoTokenizer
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
