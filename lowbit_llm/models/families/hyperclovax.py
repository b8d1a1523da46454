"""HyperCLOVA X: Granite's multipliers, and perhaps norms on the outputs."""

from dataclasses import replace
from typing import Any

from ..blocks.layers import Norms, serial_layer
from ..builder import Builder
from . import granite


def layer(b: Builder, m: Any) -> None:
    norms = Norms(after_mixer="post_norm1", after_mlp="post_norm2")
    serial_layer(b, m, norms=norms, residual_scale=m.residual_multiplier)


FAMILY = replace(
    granite.FAMILY,
    known_as="HyperCLOVA X SEED",
    layer=layer,
    logits=lambda config, logits: logits * config.logits_scaling,
)
