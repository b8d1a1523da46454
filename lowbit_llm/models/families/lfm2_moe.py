"""LFM2's mixtures, which route by biased sigmoids."""

from dataclasses import replace

from . import lfm2

FAMILY = replace(lfm2.FAMILY, known_as="LFM2-8B-A1B, LFM2-24B-A2B")
