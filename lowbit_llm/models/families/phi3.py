"""Phi-3 and Phi-4: merged projections."""

from ..family import Family, window_of_config

FAMILY = Family(
    qkv=("self_attn.qkv_proj",),
    gate_up=("mlp.gate_up_proj",),
    activation="mlp.activation_fn",
    window=window_of_config,
    dropouts=("attention_dropout", "resid_pdrop"),
)
