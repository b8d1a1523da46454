"""Qwen2: Llama with a window in some layers."""

from ..blocks.layers import windowed_layer
from ..family import Family

FAMILY = Family("Qwen2, Qwen2.5, QwQ", windowed_layer)
