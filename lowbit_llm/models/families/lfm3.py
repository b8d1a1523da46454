"""LFM3: LFM2 with windows, a gate for each head, and norms on the outputs."""

from dataclasses import replace

from . import lfm2

FAMILY = replace(lfm2.FAMILY, known_as="LFM3", rotary_per_layer_type=True)
