"""Arcee: Llama with an MLP without a gate."""

from ..blocks.layers import serial_layer
from ..family import Family

FAMILY = Family("AFM-4.5B", serial_layer)
