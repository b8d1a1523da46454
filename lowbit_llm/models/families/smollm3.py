"""SmolLM3: some layers have no rotary embedding."""

from typing import Any

from ..blocks import pre_norm_layer
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any) -> None:
    pre_norm_layer(b, m, window=m.self_attn.sliding_window, rotary=bool(m.self_attn.use_rope))


FAMILY = Family(layer)
