"""Lara Mini: gated delta nets, windows with RoPE, and full attention without it."""

from typing import Any

from ...kernels.structs import Pairing
from ..blocks.attention import window_of_type
from ..blocks.layers import serial_layer
from ..blocks.recurrent import delta_net
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any) -> None:
    if m.first("linear_attn"):
        serial_layer(b, m, delta_net)
    else:
        window = window_of_type(b)
        serial_layer(b, m, window=window, pairing=None if window is None else Pairing.HALVES)


FAMILY = Family("Lara 4 Mini", layer)
