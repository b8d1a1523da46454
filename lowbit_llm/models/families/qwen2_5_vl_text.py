"""Qwen2.5-VL's text model: Qwen2 with three axes of positions."""

from dataclasses import replace

from . import qwen2

FAMILY = replace(qwen2.FAMILY, known_as="Qwen2.5-VL")
