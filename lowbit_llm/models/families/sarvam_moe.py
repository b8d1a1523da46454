"""Checkpoints that load onto GLM-4.5's classes."""

from dataclasses import replace

from . import glm4_moe

FAMILY = replace(glm4_moe.FAMILY, known_as="Sarvam 30B")
