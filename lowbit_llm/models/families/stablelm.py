"""Stable LM: layer norms, perhaps one for each head, and perhaps attention beside the MLP."""

from typing import Any

from ...ops.operands import Slice
from ..blocks.attention import HeadNorms, Heads
from ..blocks.layers import parallel_layer, serial_layer
from ..builder import Builder
from ..family import Family


def _normalize_each_head(b: Builder, heads: Heads, module: Any) -> HeadNorms:
    if module.qk_layernorm:
        for own, found in ((heads.queries, module.q_layernorm), (heads.keys, module.k_layernorm)):
            for index, start in enumerate(own.starts):
                head = Slice(own.buffer, start, own.size)
                b.norm(head, getattr(found.norms, str(index))).write(head, False)
    return [None, None]


def layer(b: Builder, m: Any) -> None:
    (parallel_layer if m.use_parallel_residual else serial_layer)(
        b, m, prepare=_normalize_each_head
    )


FAMILY = Family("Stable LM 2, Stable LM 3B, Stable Code", layer)
