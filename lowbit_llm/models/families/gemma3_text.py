"""Gemma 3's text model: normalized heads, and a rotary table for each type of layer."""

from dataclasses import replace

from . import gemma2

FAMILY = replace(
    gemma2.FAMILY,
    known_as="Gemma 3",
    rotary_per_layer_type=True,
    attention_soft_cap=None,  # the config has the field, but the model does not apply it
)
