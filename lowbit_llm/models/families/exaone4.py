"""EXAONE 4: OLMo 2's norms. If there are windows, only the layers with one have RoPE."""

from functools import partial
from typing import Any

from ...kernels.structs import Pairing
from ..blocks.attention import window_of_type
from ..blocks.layers import POST_NORMS, serial_layer
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any, **facts: Any) -> None:
    window = window_of_type(b)
    is_turned = window is not None or m.self_attn.sliding_window is None
    serial_layer(b, m, window=window, pairing=Pairing.HALVES if is_turned else None, **facts)


FAMILY = Family("EXAONE 4.0, EXAONE 4.5", partial(layer, norms=POST_NORMS))
