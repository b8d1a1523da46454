"""Stock PEFT and Trainer work on low-bit models, so this mostly gives them BigDL's names."""

from typing import Any

import peft
from peft import PeftModel, get_peft_model
from transformers import TrainingArguments

__all__ = [
    "LoraConfig",
    "PeftModel",
    "TrainingArguments",
    "get_peft_model",
    "prepare_model_for_kbit_training",
]


def LoraConfig(*args: Any, training_mode: str = "qlora", **kwargs: Any) -> peft.LoraConfig:
    """ "qlora" and "lora" differ only in the model that they are applied to."""
    if training_mode not in ("qlora", "lora"):
        raise ValueError(
            f"training_mode={training_mode!r} is not supported. QA-LoRA exists to make merging "
            'exact: use "qlora", and then lowbit_llm.merge_adapter.'
        )
    return peft.LoraConfig(*args, **kwargs)


def prepare_model_for_kbit_training(
    model: Any, use_gradient_checkpointing: bool = True, gradient_checkpointing_kwargs: Any = None
) -> Any:
    """PEFT's own turns checkpointing on only for the quantizers that it knows."""
    model.requires_grad_(False)
    if use_gradient_checkpointing:
        options = gradient_checkpointing_kwargs or {"use_reentrant": False}
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=options)
    return model
