"""Phi-2: attention beside the MLP after one layer norm."""

from ..blocks.layers import parallel_layer
from ..family import Family

FAMILY = Family("Phi-1, Phi-1.5, Phi-2", parallel_layer, final="final_layernorm")
