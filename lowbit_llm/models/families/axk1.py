"""A.X K1: DeepSeek-V3 with a norm after each mixture."""

from functools import partial
from typing import Any

from ..blocks.latent import latent_attention
from ..blocks.layers import serial_layer
from ..blocks.mlp import mlp_or_moe
from ..builder import Builder, Pending, Rows
from ..family import Family


def _feed_forward(b: Builder, x: Rows, module: Any) -> Pending:
    output = mlp_or_moe(b, x, module)
    return b.norm(output, module.post_mlp_layernorm) if module.first("experts") else output


FAMILY = Family("A.X K1", partial(serial_layer, mixer=latent_attention, feed_forward=_feed_forward))
