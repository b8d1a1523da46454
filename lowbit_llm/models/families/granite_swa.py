"""Granite with windows and sinks, in which a layer may have no RoPE."""

from dataclasses import replace
from typing import Any

from ..builder import Builder
from . import granite


def layer(b: Builder, m: Any) -> None:
    theta = b.config.layer_rope_theta[b.index]
    if theta and theta != b.config.rope_parameters["rope_theta"]:
        b.refuse(f"its layer_rope_theta, {theta}, is not the config's rope_theta")
    granite.layer(b, m, has_rope=bool(theta))


FAMILY = replace(granite.FAMILY, known_as="Granite SWASH 2B", layer=layer)
