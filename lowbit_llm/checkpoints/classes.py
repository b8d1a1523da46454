"""Which of transformers' classes read a released checkpoint, where its Auto classes do not say."""

import os
from collections import ChainMap
from collections.abc import Container
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from .origin import hub_options

# Released under a name of their own, with a copy of another model's code.
_SAME_MODELS = {"kimi_k2": "deepseek_v3"}


class _Models(ChainMap[Any, Any]):
    def register(self, *args: Any, **kwargs: Any) -> None:
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING.register(*args, **kwargs)


# Many models that also see images have no class for text alone.
LANGUAGE_MODELS = _Models(
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
)


def use_known_config(source: str | os.PathLike[str], options: dict[str, Any]) -> None:
    """For such a model, puts its `config` among the options of `from_pretrained`."""
    fields, _ = transformers.PreTrainedConfig.get_config_dict(source, **hub_options(options))
    if options.get("config") is None and (known := _SAME_MODELS.get(fields.get("model_type"))):
        fields = {name: fields[name] for name in fields.keys() - {"model_type", "auto_map"}}
        config = options["config"] = transformers.AutoConfig.for_model(known, **fields)
        for name in options.keys() & vars(config).keys() - {"quantization_config", "dtype"}:
            setattr(config, name, options.pop(name))


def auto_class_name(model_type: str | None, architectures: Container[str]) -> str | None:
    """Of the Auto class that builds one of these classes, head included."""
    for task, name in (
        ("IMAGE_TEXT_TO_TEXT", "ImageTextToText"),
        ("SPEECH_SEQ_2_SEQ", "SpeechSeq2Seq"),
        ("SEQ_TO_SEQ_CAUSAL_LM", "Seq2SeqLM"),
        ("CAUSAL_LM", "CausalLM"),
        ("MASKED_LM", "MaskedLM"),
        ("SEQUENCE_CLASSIFICATION", "SequenceClassification"),
        ("TOKEN_CLASSIFICATION", "TokenClassification"),
        ("QUESTION_ANSWERING", "QuestionAnswering"),
        ("MULTIPLE_CHOICE", "MultipleChoice"),
        ("NEXT_SENTENCE_PREDICTION", "NextSentencePrediction"),
    ):
        classes = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")
        if classes.get(model_type) in architectures:
            return f"AutoModelFor{name}"
    return None
