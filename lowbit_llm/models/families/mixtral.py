"""Mixtral: Mistral with a mixture of experts."""

from ..family import Family, always, window_of_config

FAMILY = Family(
    window=window_of_config,
    renormalizes=always,
    dropouts=("attention_dropout", "router_jitter_noise"),
)
