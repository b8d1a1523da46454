"""Finds the decoders of a model that belong to a family, and patches those instances."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ..kernels.pages import CacheFormat
from ..nn.extend import extend, restore
from ..nn.same_bits import SameBitsLinear
from . import find_family
from .builder import is_stock
from .decoder import FusedDecoder, FusedLayer, Fusion
from .family import Family
from .fused_rows import FusedRows, RowFusion


def find_decoders(model: nn.Module) -> Iterator[tuple[str, Any, Family]]:
    """A checkpoint's own code may reuse a `model_type` for other arithmetic, so it is left out."""
    for name, module in model.named_modules():
        family = find_family(getattr(vars(module).get("config"), "model_type", ""))
        parts = family and {family.embedding, family.layers, family.final}
        if family and parts and module._modules.keys() >= parts and is_stock(module):
            yield name, module, family


def keep_soft_caps(model: nn.Module) -> None:
    """transformers 5.17 defaults to SDPA, which drops the cap, so that layers would disagree."""
    for _, decoder, family in find_decoders(model):
        is_capped = family.attention_soft_cap and getattr(decoder.config, family.attention_soft_cap)
        if is_capped and decoder.config._attn_implementation == "sdpa":
            decoder.config._attn_implementation = "eager"


def is_assistant(model: nn.Module | None) -> bool:
    """Gemma 4's drafter. Its layers read another model's cache, so their ops are built for that."""
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    return model_type in ("gemma4_assistant", "gemma4_unified_assistant")


def fuse(model: nn.Module, cache_format: CacheFormat = "float16", strict: bool = False) -> None:
    for _, decoder, family in [] if is_assistant(model) else list(find_decoders(model)):
        extend(decoder, FusedDecoder)
        decoder._lowbit_fusion = Fusion(family, cache_format, strict)
        for layer in decoder.get_submodule(family.layers):
            extend(layer, FusedLayer)
        for module in map(decoder.get_submodule, (family.final, *family.outer_norms)):
            extend(module, FusedRows)
            module._lowbit_rows = RowFusion(family, decoder.config, strict)
        head = getattr(model, "lm_head", None)
        if type(head) is nn.Linear:
            extend(head, SameBitsLinear)


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, FusedDecoder | FusedLayer | FusedRows | SameBitsLinear):
            restore(module)
