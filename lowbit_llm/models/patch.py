"""Finds the decoders of a model that belong to a family, and patches those instances."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ..nn.extend import extend, restore
from ..nn.same_bits import SameBitsLinear, SameBitsNorm
from . import find_family
from .builder import is_stock
from .decoder import FusedDecoder, FusedLayer, Fusion
from .family import Family

_DECODER_PARTS = {"embed_tokens", "layers", "rotary_emb", "norm"}


def find_decoders(model: nn.Module) -> Iterator[tuple[str, Any, Family]]:
    """A checkpoint's own code may reuse a `model_type` for other arithmetic, so it is left out."""
    for name, module in model.named_modules():
        if module._modules.keys() >= _DECODER_PARTS and is_stock(module):
            family = find_family(getattr(getattr(module, "config", None), "model_type", ""))
            if family is not None:
                yield name, module, family


def keep_soft_caps(model: nn.Module) -> None:
    """transformers 5.17 defaults to SDPA, which drops the cap, so that layers would disagree."""
    for _, decoder, family in find_decoders(model):
        is_capped = family.attention_soft_cap and getattr(decoder.config, family.attention_soft_cap)
        if is_capped and decoder.config._attn_implementation == "sdpa":
            decoder.config._attn_implementation = "eager"


def fuse(model: nn.Module, int8_cache: bool) -> None:
    for _, decoder, family in list(find_decoders(model)):
        extend(decoder, FusedDecoder)
        decoder._lowbit_fusion = Fusion(family, int8_cache)
        for layer in decoder.layers:
            extend(layer, FusedLayer)
        extend(decoder.norm, SameBitsNorm)
        decoder.norm._lowbit_weight_offset = family.norm_weight_offset
        head = getattr(model, "lm_head", None)
        if type(head) is nn.Linear:
            extend(head, SameBitsLinear)


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, FusedDecoder | FusedLayer | SameBitsNorm | SameBitsLinear):
            restore(module)
