"""Checkpoints that load onto DeepSeek-V3's classes."""

from dataclasses import replace

from . import deepseek_v3

FAMILY = replace(deepseek_v3.FAMILY, known_as="Sarvam 105B")
