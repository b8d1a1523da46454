"""MiniCPM5's mixtures: an output gate, and DeepSeek-V3's routing."""

from functools import partial

from ..blocks.layers import serial_layer
from ..family import Family

FAMILY = Family("MiniCPM5-15B-A2.5B", partial(serial_layer, gate_in_queries=True))
