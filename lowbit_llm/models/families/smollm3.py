"""SmolLM3: some layers have no rotary embedding."""

from typing import Any

from ...kernels.structs import Pairing
from ..blocks.layers import windowed_layer
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any) -> None:
    windowed_layer(b, m, pairing=Pairing.HALVES if m.self_attn.use_rope else None)


FAMILY = Family("SmolLM3", layer)
