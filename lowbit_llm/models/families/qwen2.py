"""Qwen2 and Qwen2.5: Llama with a window in some layers."""

from typing import Any

from ..blocks import pre_norm_layer
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any) -> None:
    pre_norm_layer(b, m, window=m.self_attn.sliding_window)


FAMILY = Family(layer)
