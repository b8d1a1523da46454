"""Seed-OSS, which has Llama's architecture."""

from ..blocks.layers import serial_layer
from ..family import Family

FAMILY = Family("Seed-OSS-36B", serial_layer)
