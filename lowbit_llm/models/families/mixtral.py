"""Mixtral: Mistral with a mixture of experts."""

from typing import Any

from ..blocks import pre_norm_layer
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any) -> None:
    pre_norm_layer(b, m, window=getattr(b.config, "sliding_window", None), renormalize=True)


FAMILY = Family(layer, dropouts=("attention_dropout", "router_jitter_noise"))
