"""Ministral: Llama with a window in some layers."""

from ..blocks.layers import windowed_layer
from ..family import Family

FAMILY = Family("Ministral 8B", windowed_layer)
