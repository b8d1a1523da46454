"""Hy3: Qwen3's attention, biased sigmoid routing and a shared expert."""

from ..blocks.layers import serial_layer
from ..family import Family

FAMILY = Family("Hy3", serial_layer)
