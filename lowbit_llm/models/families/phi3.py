"""Phi-3: Mistral with merged projections."""

from ..blocks.layers import windowed_layer
from ..family import Family

FAMILY = Family("Phi-3, Phi-3.5, Phi-4", windowed_layer)
