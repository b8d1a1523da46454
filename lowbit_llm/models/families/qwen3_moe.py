"""Qwen3-MoE: Qwen3 with a mixture of experts in most or all layers."""

from typing import Any

from ..blocks import pre_norm_layer
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any) -> None:
    pre_norm_layer(b, m, window=getattr(b.config, "sliding_window", None), head_norms=True)


FAMILY = Family(layer)
