"""Qwen3-VL's text model: Qwen3 with three axes of positions."""

from ..blocks.layers import serial_layer
from ..family import Family

FAMILY = Family("Qwen3-VL", serial_layer)
