"""Youtu-LLM: DeepSeek-V3 without experts."""

from dataclasses import replace

from . import deepseek_v3

FAMILY = replace(deepseek_v3.FAMILY, known_as="Youtu-LLM")
