"""Bamba: most layers have Mamba 2 in place of attention."""

from typing import Any

from ..blocks.attention import attention
from ..blocks.layers import Norms, serial_layer
from ..blocks.recurrent import mamba2
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any) -> None:
    serial_layer(
        b, m, mamba2 if m.first("mamba") else attention, norms=Norms(before_mlp="pre_ff_layernorm")
    )


FAMILY = Family("Bamba", layer, final="final_layernorm", layer_gives_pair=True)
