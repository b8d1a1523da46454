"""Laguna: a softplus gate on attention, heads that differ by layer, and biased sigmoid routing."""

from typing import Any

from ...kernels.structs import Activation
from ..blocks.layers import windowed_layer
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any) -> None:
    windowed_layer(b, m, gate=m.self_attn.g_proj, gate_activation=Activation.SOFTPLUS)


FAMILY = Family("Laguna", layer, rotary_per_layer_type=True)
