"""Mixtral: Mistral with a mixture of experts."""

from ..blocks.layers import windowed_layer
from ..family import Family

FAMILY = Family("Mixtral", windowed_layer)
