"""GLM-4.5: biased sigmoid routing, a shared expert, and dense first layers."""

from ..blocks.layers import serial_layer
from ..family import Family

FAMILY = Family("GLM-4.5, GLM-4.5-Air, GLM-4.6, GLM-4.7", serial_layer)
