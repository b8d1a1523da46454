"""VaultGemma: Gemma 2 without the norms of the outputs."""

from dataclasses import replace
from functools import partial

from ..blocks.layers import Norms, windowed_layer
from . import gemma2

FAMILY = replace(
    gemma2.FAMILY,
    known_as="VaultGemma",
    layer=partial(windowed_layer, norms=Norms(before_mlp="pre_feedforward_layernorm")),
)
