"""Qwen2 and Qwen2.5."""

from ..family import Family, window_of_layer

FAMILY = Family(window=window_of_layer)
