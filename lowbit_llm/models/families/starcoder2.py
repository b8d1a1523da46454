"""StarCoder2: Mistral with layer norms, biases and an MLP without a gate."""

from ..blocks.layers import windowed_layer
from ..family import Family

FAMILY = Family("StarCoder2", windowed_layer)
