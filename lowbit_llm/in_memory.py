"""Converts a model that is already loaded."""

import copy
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from .checkpoints.origin import Origin
from .formats import FORMATS
from .model import CacheFormat, Optimize, Quantizer, check_options, equip
from .models.patch import unfuse
from .nn.packed_module import PackedModule
from .quantize.config import METHOD, LowBitConfig
from .quantize.conversion import convert_model
from .quantize.rounding import require_finite
from .quantize.selection import select_weights

Model = TypeVar("Model", bound=nn.Module)


def optimize_model(
    model: Model,
    low_bit: str | None = "int4",
    optimize_llm: Optimize = True,
    modules_to_not_convert: Iterable[str] | None = None,
    *,
    tokenizer: Any = None,
    kv_cache: CacheFormat | None = None,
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
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"optimize_model takes a torch module, not {type(model).__name__}.")
    check_options(optimize_llm, kv_cache)
    origin = getattr(model, "_lowbit_origin", None)
    if origin is None or tokenizer is not None:
        origin = Origin(getattr(model, "name_or_path", ""), given_tokenizer=tokenizer)
    is_low_bit = any(isinstance(module, PackedModule) for module in model.modules())
    if low_bit is None:
        if not is_low_bit or modules_to_not_convert:
            raise ValueError(
                "With low_bit=None, the model must be low-bit already and "
                'modules_to_not_convert has no meaning. Pass a format, such as low_bit="int4".'
            )
    elif is_low_bit:
        raise ValueError(
            "This model is low-bit already. Pass low_bit=None to change only how it runs, or "
            "convert the original model: rounding twice loses quality."
        )
    else:
        _convert(model, LowBitConfig(low_bit, modules_to_not_convert), tokenizer)
    equip(model, origin, optimize_llm, kv_cache)
    return model


def _convert(model: Any, config: LowBitConfig, tokenizer: Any) -> None:
    for name, parameter in model.named_parameters():
        if not parameter.is_cpu:
            raise ValueError(f"{name} is on {parameter.device}. Move the model to the CPU first.")
    weights = select_weights(model, config)
    # Checked in advance, so that a failure leaves the caller's model whole.
    require_finite(model)
    unfuse(model)
    convert_model(model, weights, FORMATS[config.format].rotated, tokenizer, owns_sources=False)
    model.requires_grad_(False)
    if isinstance(model, PreTrainedModel):
        # Another model may have been built from the same config object.
        _give_own_configs(model)
        model.config.dtype = torch.float32
        model.config.quantization_config = config
        model.hf_quantizer = Quantizer(config)
        model.is_quantized, model.quantization_method = True, METHOD
        model._weight_conversions = []


def _give_own_configs(model: nn.Module) -> None:
    copies: dict[int, Any] = {}
    owners = [
        (module, vars(module)["config"]) for module in model.modules() if "config" in vars(module)
    ]
    for module, config in owners:
        module.config = copy.deepcopy(config, copies)
