"""DeepSeek-V3: latent attention, and biased sigmoid routing within the best groups of experts."""

from functools import partial

from ..blocks.latent import latent_attention
from ..blocks.layers import serial_layer
from ..family import Family

FAMILY = Family(
    "DeepSeek-V3, R1, V3.1, Kimi K2, K2.5, Moonlight",
    partial(serial_layer, mixer=latent_attention),
)
