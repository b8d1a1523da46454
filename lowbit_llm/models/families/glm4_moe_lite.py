"""GLM-4.7-Flash, which has DeepSeek-V3's architecture."""

from dataclasses import replace

from . import deepseek_v3

FAMILY = replace(deepseek_v3.FAMILY, known_as="GLM-4.7-Flash")
