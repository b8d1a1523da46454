"""OLMoE: OLMo with RMS norms, also across the heads of queries and keys, and with experts."""

from dataclasses import replace

from . import olmo

FAMILY = replace(olmo.FAMILY, known_as="OLMoE-1B-7B")
