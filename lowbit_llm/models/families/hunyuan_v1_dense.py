"""Hunyuan: the norms of queries and keys follow RoPE."""

from functools import partial
from typing import Any

from ...kernels.structs import Pairing
from ..blocks.attention import turn_before_norms
from ..blocks.layers import serial_layer
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any) -> None:
    serial_layer(b, m, prepare=partial(turn_before_norms, pairing=Pairing.HALVES), pairing=None)


FAMILY = Family("Hunyuan 0.5B to 7B, Hunyuan-MT, HY-MT1.5", layer)
