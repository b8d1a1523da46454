"""MiMo-V2-Flash: scaled values that are narrower than the keys, and sinks in the windows."""

from functools import partial
from typing import Any

from ..blocks.attention import HeadNorms, Heads
from ..blocks.layers import windowed_layer
from ..builder import Builder
from ..family import Family


def _scale_values(b: Builder, heads: Heads, module: Any) -> HeadNorms:
    b.modify(heads.values, scale=module.v_scale)
    return [None, None]


FAMILY = Family(
    "MiMo-V2-Flash", partial(windowed_layer, prepare=_scale_values), rotary_per_layer_type=True
)
