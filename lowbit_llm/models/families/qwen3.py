"""Qwen3: each query and key head is normalized."""

from ..blocks.layers import windowed_layer
from ..family import Family

FAMILY = Family("Qwen3", windowed_layer)
