"""dots.llm1: Qwen3's attention and DeepSeek-V3's mixture."""

from ..blocks.layers import windowed_layer
from ..family import Family

FAMILY = Family("dots.llm1", windowed_layer)
