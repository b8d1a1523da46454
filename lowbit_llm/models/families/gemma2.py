"""Gemma 2: four norms that store their weight less one, and soft caps."""

from typing import Any

from ..blocks import attention, gated_mlp
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any, head_norms: bool = False) -> None:
    x, window = b.norm(b.hidden, m.input_layernorm), m.self_attn.sliding_window
    x = attention(b, x, m.self_attn, window=window, head_norms=head_norms)
    b.residual(b.norm(x, m.post_attention_layernorm))
    x = gated_mlp(b, b.norm(b.hidden, m.pre_feedforward_layernorm), m.mlp)
    b.residual(b.norm(x, m.post_feedforward_layernorm))


FAMILY = Family(
    layer,
    norm_weight_offset=1.0,
    embedding_scale="embed_scale",
    attention_soft_cap="attn_logit_softcapping",
    logit_soft_cap="final_logit_softcapping",
)
