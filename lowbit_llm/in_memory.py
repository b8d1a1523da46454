"""Converts a model that is already loaded."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from .checkpoints.origin import Origin
from .model import CacheFormat, Optimize, Quantizer, check_options, equip
from .models.patch import unfuse
from .nn.packed_module import is_low_bit
from .quantize.config import METHOD, LowBitConfig, Quality
from .quantize.conversion import convert_model
from .quantize.rounding import require_finite
from .quantize.texts import Texts, read_texts

Model = TypeVar("Model", bound=nn.Module)


def optimize_model(
    model: Model,
    low_bit: str | None = "int4",
    optimize_llm: Optimize = True,
    modules_to_not_convert: Iterable[str] | None = None,
    *,
    tokenizer: Any = None,
    kv_cache: CacheFormat | None = None,
    calibration: Texts | None = None,
    quality: Quality = "default",
    layer_formats: Mapping[str, str] | None = None,
    memory_budget: int | str | None = None,
) -> Model:
    """Converts a CPU module to low bits, in place, and returns it.

    Args:
        model: A transformers model, or any module with Linear or Embedding layers.
        low_bit: The format. None converts nothing, and applies the other options to a model that
            is low-bit already.
        optimize_llm: What `optimize_model` means to `from_pretrained`: True, False or "require".
        modules_to_not_convert: Modules whose names contain one of these strings stay in float.
        tokenizer: Encodes the calibration text, and is saved with the model. Without it, "int4"
            warns and calibrates on random tokens.
        kv_cache: "float16" (the default) or "int8".
        calibration, quality, layer_formats, memory_budget: As for `from_pretrained`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"optimize_model takes a torch module, not {type(model).__name__}.")
    check_options(optimize_llm, kv_cache)
    origin = getattr(model, "_lowbit_origin", None)
    if origin is None or tokenizer is not None:
        origin = Origin(getattr(model, "name_or_path", ""), given_tokenizer=tokenizer)
    if low_bit is None:
        converting = modules_to_not_convert, calibration, layer_formats, memory_budget
        if not is_low_bit(model) or any(converting) or quality != "default":
            raise ValueError(
                "With low_bit=None, the model must be low-bit already, and only optimize_llm, "
                'kv_cache and tokenizer apply. Pass a format, such as low_bit="int4".'
            )
    elif is_low_bit(model):
        raise ValueError(
            "This model is low-bit already. Pass low_bit=None to change only how it runs, or "
            "convert the original model: rounding twice loses quality."
        )
    else:
        config = LowBitConfig(
            low_bit, modules_to_not_convert, layer_formats, memory_budget, quality
        )
        _convert(model, config, tokenizer, calibration)
    equip(model, origin, optimize_llm, kv_cache)
    return model


def _convert(model: Any, config: LowBitConfig, tokenizer: Any, calibration: Texts | None) -> None:
    documents = None if calibration is None else read_texts(calibration)
    for name, parameter in model.named_parameters():
        if not parameter.is_cpu:
            raise ValueError(f"{name} is on {parameter.device}. Move the model to the CPU first.")
    # Checked in advance, so that a failure leaves the caller's model whole.
    require_finite(model)
    unfuse(model)
    convert_model(model, config, tokenizer, documents)
    model.requires_grad_(False)
    if isinstance(model, PreTrainedModel):
        # Another model may have been built from the same config object.
        _give_own_configs(model)
        model.config.dtype = torch.float32
        model.config.quantization_config = config
        model.hf_quantizer = Quantizer(config)
        model.hf_quantizer.converted_here = True
        model.is_quantized, model.quantization_method = True, METHOD
        model._weight_conversions = []


def _give_own_configs(model: nn.Module) -> None:
    copies: dict[int, Any] = {}
    owners = [
        (module, vars(module)["config"]) for module in model.modules() if "config" in vars(module)
    ]
    for module, config in owners:
        module.config = copy.deepcopy(config, copies)
