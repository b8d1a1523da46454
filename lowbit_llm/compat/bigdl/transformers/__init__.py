"""Our Auto classes, with BigDL's arguments too."""

from lowbit_llm.compat.loaders import BigDLAuto
from lowbit_llm.loading import auto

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
]


class AutoModel(BigDLAuto, auto.AutoModel): ...


class AutoModelForCausalLM(BigDLAuto, auto.AutoModelForCausalLM): ...


class AutoModelForImageTextToText(BigDLAuto, auto.AutoModelForImageTextToText): ...


class AutoModelForMaskedLM(BigDLAuto, auto.AutoModelForMaskedLM): ...


class AutoModelForMultipleChoice(BigDLAuto, auto.AutoModelForMultipleChoice): ...


class AutoModelForNextSentencePrediction(BigDLAuto, auto.AutoModelForNextSentencePrediction): ...


class AutoModelForQuestionAnswering(BigDLAuto, auto.AutoModelForQuestionAnswering): ...


class AutoModelForSeq2SeqLM(BigDLAuto, auto.AutoModelForSeq2SeqLM): ...


class AutoModelForSequenceClassification(BigDLAuto, auto.AutoModelForSequenceClassification): ...


class AutoModelForSpeechSeq2Seq(BigDLAuto, auto.AutoModelForSpeechSeq2Seq): ...


class AutoModelForTokenClassification(BigDLAuto, auto.AutoModelForTokenClassification): ...
