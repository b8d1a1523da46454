"""Qwen3.5: three layers in four are gated delta nets, and attention has an output gate."""

from typing import Any

from ..blocks.attention import attention
from ..blocks.mlp import mlp_or_moe
from ..blocks.recurrent import delta_net
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any) -> None:
    x = b.norm(b.hidden, m.input_layernorm)
    if hasattr(m, "linear_attn"):
        b.residual(delta_net(b, x, m.linear_attn))
    else:
        b.residual(attention(b, x, m.self_attn, gate_in_queries=True))
    b.residual(mlp_or_moe(b, b.norm(b.hidden, m.post_attention_layernorm), m.mlp))


FAMILY = Family("Qwen3.5, Qwen3.6-27B, Qwen3.8-27B", layer, norm_weight_offset=1.0)
