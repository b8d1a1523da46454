"""Run transformers models in 4 bits by changing one import."""

import sys as _sys
from pathlib import Path as _Path
from typing import TYPE_CHECKING, Any

from .loading.gc_pause import gc_paused as _gc_paused

__version__ = "0.1.0"

__all__ = [
    "AutoConfig",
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
    "AutoProcessor",
    "AutoTokenizer",
    "Chat",
    "LowBitConfig",
    "dequantize",
    "explain",
    "export",
    "generate_many",
    "llm_convert",
    "llm_patch",
    "llm_unpatch",
    "merge_adapter",
    "optimize_model",
    "pipeline",
    "verify",
]

__path__.append(str(_Path(__file__).parent / "compat" / "bigdl"))


def _is_the_command() -> bool:
    """The command imports torch and transformers, which take seconds, only if it needs them."""
    program = next(iter(_sys.argv), "")
    name = _sys.orig_argv[-len(_sys.argv)] if program == "-m" else _Path(program).stem
    return name == (__name__ if program == "-m" else "lowbit-llm")


def __getattr__(name: str) -> Any:
    """transformers' other classes, so that one import line can change as a whole."""
    if name[:1].isupper() or name == "set_seed":
        from .loading.auto import transformers_name

        if (found := transformers_name(name)) is not None:
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if TYPE_CHECKING or not _is_the_command():
    with _gc_paused():
        from transformers import AutoConfig, AutoProcessor

        from . import registration as _registration  # noqa: F401
        from .chat.conversation import Chat
        from .chat.generate_many import generate_many
        from .compat.loaders import optimize_model
        from .compat.patching import llm_convert, llm_patch, llm_unpatch
        from .exporting.model import export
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
        from .loading.pipeline import pipeline
        from .loading.tokenizer import AutoTokenizer
        from .quantize.config import LowBitConfig
        from .quantize.dequantize import dequantize
        from .quantize.merge_lora import merge_adapter
        from .verify.run import verify
