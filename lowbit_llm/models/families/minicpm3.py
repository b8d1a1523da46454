"""MiniCPM3: latent attention, and scales of the embeddings, the residuals and the head's input."""

from typing import Any

from ...kernels.structs import Pairing
from ..blocks.latent import latent_attention
from ..blocks.layers import serial_layer
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any) -> None:
    serial_layer(b, m, latent_attention, residual_scale=m.residual_scale, pairing=Pairing.HALVES)


FAMILY = Family(
    "MiniCPM3-4B",
    layer,
    embedding_scale="embed_scale",
    before_head=lambda config, hidden: hidden / config.logits_scaling,
)
