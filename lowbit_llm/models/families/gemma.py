"""Gemma: norms that store their weight less one, and scaled embeddings."""

from ..blocks.layers import serial_layer
from ..family import Family

FAMILY = Family(
    "Gemma, CodeGemma", serial_layer, norm_weight_offset=1.0, embedding_scale="embed_scale"
)
