"""Qwen3.5's mixtures, which have a shared expert beside the routed ones."""

from dataclasses import replace

from . import qwen3_5_text

FAMILY = replace(qwen3_5_text.FAMILY, known_as="Qwen3.5 and Qwen3.6 mixtures (35B-A3B and up)")
