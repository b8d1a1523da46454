"""Converts a model that is already loaded."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from ..checkpoints.origin import Origin
from ..generation.runtime import runtime_of
from ..models.patch import unfuse
from ..nn.packed_module import is_low_bit
from ..nn.wrappers import unwrapped, wrapped_model
from ..private_names import forget_weight_conversions
from ..quantize.config import METHOD, LowBitConfig, Quality
from ..quantize.conversion import convert_model
from ..quantize.rounding import require_finite
from ..quantize.texts import Texts, read_texts
from .equip import CacheFormat, Optimize, Quantizer, check_options, equip, report_unfused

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

    If the conversion fails or is interrupted, the module is left as it was.

    Args:
        model: A transformers model, or any module with Linear or Embedding layers.
        low_bit: The format. None converts nothing, and applies the other options to a model that
            is low-bit already.
        optimize_llm: What `optimize_model` means to `from_pretrained`: True, False or "require".
        modules_to_not_convert: Modules whose names contain one of these strings stay in float.
        tokenizer: Encodes the calibration text, and is saved with the model. Without it, "int4"
            warns and calibrates on random tokens.
        kv_cache: "float16" (the default), "int8" or "int4".
        calibration, quality, layer_formats, memory_budget: As for `from_pretrained`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"optimize_model takes a torch module, not {type(model).__name__}.")
    check_options(optimize_llm, kv_cache)
    given, model = model, wrapped_model(model)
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
    if kv_cache and not any(hasattr(part, "generate") for part in _checkpoints_in(model)):
        warnings.warn(f"kv_cache is ignored: {type(model).__name__} keeps no cache.", stacklevel=3)
    if tokenizer is not None and not _checkpoints_in(model):
        warnings.warn(
            f"tokenizer is ignored: {type(model).__name__} is not a transformers model.",
            stacklevel=3,
        )
    with _undone_on_failure(model):
        if low_bit is not None:
            config = LowBitConfig(
                low_bit, modules_to_not_convert, layer_formats, memory_budget, quality
            )
            _convert(model, config, tokenizer, calibration)
        # Those inside a plain module can be saved on their own too.
        for part in dict.fromkeys([*_converted_parts(model), model]):
            equip(part, _origin_of(part, tokenizer), optimize_llm, kv_cache)
            report_unfused(part, optimize_llm)
    return given


def _checkpoints_in(module: nn.Module) -> list[Any]:
    """The outermost transformers models: the module itself, if it is one."""
    if isinstance(module, PreTrainedModel):
        return [module]
    return [model for child in module.children() for model in _checkpoints_in(child)]


def _converted_parts(model: nn.Module) -> list[Any]:
    return [part for part in _checkpoints_in(model) if part is model or is_low_bit(part)]


def _origin_of(model: nn.Module, tokenizer: Any) -> Origin:
    name = getattr(model, "name_or_path", None) or ""
    origin = runtime_of(model).origin or Origin(name)
    return origin if tokenizer is None else origin.with_tokenizer(tokenizer)


@contextmanager
def _undone_on_failure(model: nn.Module) -> Iterator[None]:
    """Nothing is copied: conversion replaces classes, attributes and data, and writes into none."""
    classes = [(module, type(module)) for module in model.modules()]
    tables: list[tuple[Any, dict[str, Any]]] = [
        (table, dict(table))
        for module in model.modules()
        for table in (vars(module), module._parameters, module._buffers, module._modules)
    ]
    tensors = [(t, t.data, t.requires_grad) for t in (*model.parameters(), *model.buffers())]
    try:
        yield
    except BaseException:
        for module, stock in classes:
            object.__setattr__(module, "__class__", stock)
        for table, entries in tables:
            table.clear()
            table.update(entries)
        for tensor, data, requires_grad in tensors:
            tensor.data, tensor.requires_grad = data, requires_grad
        raise


def _convert(model: Any, config: LowBitConfig, tokenizer: Any, calibration: Texts | None) -> None:
    documents = None if calibration is None else read_texts(calibration)
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(f"{name} has no values: it is on the meta device. Load them first.")
        if not parameter.is_cpu:
            raise ValueError(f"{name} is on {parameter.device}. Move the model to the CPU first.")
    require_finite(model)
    unfuse(model)
    with unwrapped(model):
        convert_model(model, config, tokenizer, documents)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.float()  # an adapter's, which stays unrounded
    model.requires_grad_(False)
    for part in _converted_parts(model):
        # Another model may have been built from the same config object.
        _give_own_configs(part)
        part.config.dtype = torch.float32
        part.config.quantization_config = config
        part.hf_quantizer = Quantizer(config)
        part.hf_quantizer.converted_here = True
        part.is_quantized, part.quantization_method = True, METHOD
        forget_weight_conversions(part)


def _give_own_configs(model: nn.Module) -> None:
    copies: dict[int, Any] = {}
    owners = [
        (module, vars(module)["config"]) for module in model.modules() if "config" in vars(module)
    ]
    for module, config in owners:
        module.config = copy.deepcopy(config, copies)
