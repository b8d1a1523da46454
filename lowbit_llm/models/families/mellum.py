"""Mellum 2: Qwen3-MoE with a rotary table for each type of layer."""

from ..blocks.layers import windowed_layer
from ..family import Family

FAMILY = Family("Mellum 2", windowed_layer, rotary_per_layer_type=True)
