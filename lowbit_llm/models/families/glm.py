"""GLM: the rotary embedding turns adjacent pairs, in part of each head."""

from typing import Any

from ..blocks import pre_norm_layer
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any) -> None:
    pre_norm_layer(b, m, interleaved=True)


FAMILY = Family(layer)
