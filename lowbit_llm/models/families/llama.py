"""Llama, and the models that share its architecture."""

from ..blocks.layers import pre_norm_layer
from ..family import Family

FAMILY = Family("Llama 1 to 3.3, SmolLM2, SmolVLM, Falcon3, Yi", pre_norm_layer)
