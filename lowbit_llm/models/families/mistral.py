"""Mistral: Llama with one optional window for all layers."""

from ..blocks.layers import windowed_layer
from ..family import Family

FAMILY = Family("Mistral 7B, Nemo, Small 3, Devstral, Magistral", windowed_layer)
