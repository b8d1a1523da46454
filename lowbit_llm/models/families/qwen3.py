"""Qwen3: each query and key head is normalized."""

from typing import Any

from ..blocks import pre_norm_layer
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any) -> None:
    pre_norm_layer(b, m, window=m.self_attn.sliding_window, head_norms=True)


FAMILY = Family(layer)
