"""Phi-3 and Phi-4: Mistral with merged projections."""

from typing import Any

from ..blocks import pre_norm_layer
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any) -> None:
    pre_norm_layer(b, m, window=getattr(b.config, "sliding_window", None))


FAMILY = Family(layer, dropouts=("attention_dropout", "resid_pdrop"))
