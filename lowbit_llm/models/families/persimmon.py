"""Persimmon: GPT-NeoX's parts in Llama's order, with layer norms of the heads."""

from ..blocks.layers import serial_layer
from ..family import Family

FAMILY = Family("Persimmon, Fuyu", serial_layer, final="final_layernorm")
