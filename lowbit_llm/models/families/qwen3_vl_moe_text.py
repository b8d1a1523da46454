"""The text model of Qwen3-VL's mixtures."""

from ..blocks.layers import serial_layer
from ..family import Family

FAMILY = Family("Qwen3-VL-30B-A3B, Qwen3-VL-235B", serial_layer)
