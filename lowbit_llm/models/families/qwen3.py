"""Qwen3: each query and key head is normalized."""

from ..family import Family, window_of_layer

FAMILY = Family(query_norm="self_attn.q_norm", key_norm="self_attn.k_norm", window=window_of_layer)
