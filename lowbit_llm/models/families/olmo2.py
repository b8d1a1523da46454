"""OLMo 2: norms follow attention and the MLP, and none comes before them."""

from functools import partial

from ..blocks.layers import POST_NORMS, serial_layer
from ..family import Family

FAMILY = Family("OLMo 2", partial(serial_layer, norms=POST_NORMS))
