"""Qwen3-MoE: Qwen3 with a mixture of experts in most or all layers."""

from ..blocks.layers import windowed_layer
from ..family import Family

FAMILY = Family("Qwen3-30B-A3B, Qwen3-235B, Qwen3-Coder", windowed_layer)
