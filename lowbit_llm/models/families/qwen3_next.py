"""Qwen3-Next: Qwen3.5's mixture, with the delta net's projections merged."""

from dataclasses import replace

from . import qwen3_5_text

FAMILY = replace(qwen3_5_text.FAMILY, known_as="Qwen3-Next, Qwen3-Coder-Next")
