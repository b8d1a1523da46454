"""Llama 1 to 3, and the models that share its architecture, such as SmolLM2."""

from ..blocks import pre_norm_layer
from ..family import Family

FAMILY = Family(pre_norm_layer)
