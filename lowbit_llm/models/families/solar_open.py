"""Solar Open: Llama's attention and DeepSeek-V3's mixture."""

from ..blocks.layers import serial_layer
from ..family import Family

FAMILY = Family("Solar Open", serial_layer)
