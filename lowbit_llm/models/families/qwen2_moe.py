"""Qwen2's mixtures, which have a gated shared expert."""

from typing import Any

from ..blocks.attention import window_of_type
from ..blocks.layers import serial_layer
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any) -> None:
    serial_layer(b, m, window=window_of_type(b))


FAMILY = Family("Qwen1.5-MoE-A2.7B, Qwen2-57B-A14B", layer)
