"""Mistral: Llama with one optional window for all layers."""

from ..family import Family, window_of_config

FAMILY = Family(window=window_of_config)
