"""Nemotron-4: layer norms that store their weight less one, and an MLP without a gate."""

from ..blocks.layers import serial_layer
from ..family import Family

FAMILY = Family("Nemotron-4, Minitron, Nemotron-Mini", serial_layer, norm_weight_offset=1.0)
