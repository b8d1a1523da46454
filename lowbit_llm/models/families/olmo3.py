"""Olmo 3: OLMo 2 with a window in most layers, and a rotary table for each type of layer."""

from functools import partial

from ..blocks.layers import POST_NORMS, windowed_layer
from ..family import Family

FAMILY = Family(
    "Olmo 3, Olmo 3.1", partial(windowed_layer, norms=POST_NORMS), rotary_per_layer_type=True
)
