"""Code World Model: Llama with a window in most layers."""

from ..blocks.layers import windowed_layer
from ..family import Family

FAMILY = Family("Code World Model", windowed_layer, output_class="CwmModelOutputWithPast")
