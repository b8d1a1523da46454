"""Qwen3.8-Flash-Next, which has the architecture of Qwen4's mixtures."""

from dataclasses import replace

from . import qwen4_moe_text

FAMILY = replace(qwen4_moe_text.FAMILY, known_as="Qwen3.8-Flash-Next")
