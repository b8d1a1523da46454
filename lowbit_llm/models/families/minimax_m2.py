"""MiniMax-M2: norms across all heads of the queries and keys, and biased sigmoid routing."""

from ..blocks.layers import serial_layer
from ..family import Family

FAMILY = Family("MiniMax-M2, M2.1, M2.5, M2.7", serial_layer)
