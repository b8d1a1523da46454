"""Jais 2: Llama with layer norms and an MLP without a gate."""

from ..blocks.layers import serial_layer
from ..family import Family

FAMILY = Family("Jais 2", serial_layer)
