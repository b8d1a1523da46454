"""Gemma 2: four norms that store their weight less one, and soft caps."""

from ..family import Family, window_of_layer

FAMILY = Family(
    attention_output_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_output_norm="post_feedforward_layernorm",
    norm_weight_offset=1.0,
    window=window_of_layer,
    attention_soft_cap="attn_logit_softcapping",
    logit_soft_cap="final_logit_softcapping",
)
