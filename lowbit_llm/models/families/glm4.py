"""GLM-4-0414: GLM with norms on the outputs of attention and the MLP."""

from dataclasses import replace

from . import glm

FAMILY = replace(
    glm.FAMILY,
    attention_output_norm="post_self_attn_layernorm",
    mlp_output_norm="post_mlp_layernorm",
)
