"""Qwen3.5 to 3.8: three layers in four are gated delta nets, and attention has an output gate."""

from typing import Any

from ..blocks import attention, delta_net, mlp_or_moe
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any, renormalize: bool | None = None) -> None:
    x = b.norm(b.hidden, m.input_layernorm)
    if hasattr(m, "linear_attn"):
        b.residual(delta_net(b, x, m.linear_attn))
    else:
        b.residual(attention(b, x, m.self_attn, head_norms=True, output_gate=True))
    x = b.norm(b.hidden, m.post_attention_layernorm)
    b.residual(mlp_or_moe(b, x, m.mlp, renormalize=renormalize))


FAMILY = Family(layer, norm_weight_offset=1.0, wrappers=("qwen3_5",))
