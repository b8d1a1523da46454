"""OLMo: weightless layer norms, and perhaps a limit on queries, keys and values."""

from functools import partial
from typing import Any

from ...kernels.structs import Activation
from ...ops import definitions as ops
from ..blocks.attention import HeadNorms, Heads, head_norms
from ..blocks.layers import serial_layer
from ..builder import Builder
from ..family import Family


def _clamp_heads(b: Builder, heads: Heads, module: Any) -> HeadNorms:
    """OLMoE's norms come first."""
    norms = head_norms(b, heads, module)
    if (limit := b.config.clip_qkv) is None:
        return norms
    if limit <= 0:
        raise ValueError(f"its clip_qkv, {limit}, is not positive")
    for each, norm in zip((heads.queries, heads.keys, heads.values), (*norms, None), strict=True):
        if norm:
            b.ops.append(ops.Normalize(each, norm, each))
        b.ops.append(ops.Combine(None, each, each, False, Activation.CLAMP, 1 / limit, limit))
    return [None, None]


FAMILY = Family("OLMo, OLMo 1.7", partial(serial_layer, prepare=_clamp_heads))
