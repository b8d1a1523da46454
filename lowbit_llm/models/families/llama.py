"""Llama, and the models that share its architecture."""

from ..blocks.layers import serial_layer
from ..family import Family

FAMILY = Family("Llama 1 to 3.3, SmolLM2, SmolVLM, Falcon3, Yi", serial_layer)
