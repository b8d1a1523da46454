"""Flint: sinks, sigmoid routing, and RoPE only in the layers with a window."""

from typing import Any

from ...kernels.structs import Pairing
from ..blocks.layers import windowed_layer
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any) -> None:
    pairing = None if m.self_attn.sliding_window is None else Pairing.HALVES
    windowed_layer(b, m, routing={"is_sigmoid": True}, pairing=pairing)


FAMILY = Family("Flint", layer)
