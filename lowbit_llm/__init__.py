"""Run transformers models in 4 bits on a CPU by changing one import."""

from transformers import AutoTokenizer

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
from .in_memory import optimize_model
from .nn.cache_argument import keep_old_name_quiet as _keep_old_name_quiet
from .quantize.dequantize import dequantize
from .report import explain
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
    "dequantize",
    "explain",
    "generate_many",
    "optimize_model",
    "verify",
]

_keep_old_name_quiet()
_register_chatglm()
