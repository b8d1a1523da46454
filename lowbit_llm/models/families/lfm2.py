"""LFM2: most layers have a gated short convolution in place of attention."""

from typing import Any

from ..blocks.attention import attention
from ..blocks.mlp import gated_mlp, mlp_or_moe
from ..blocks.recurrent import short_conv
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any) -> None:
    x = b.norm(b.hidden, m.operator_norm)
    if module := m.first("self_attn"):
        x = attention(
            b, x, module, gate=module.first("g_proj"), window=module.first("sliding_window")
        )
    else:
        x = short_conv(b, x, m.conv)
    b.residual(b.norm(x, m.post_operator_norm) if hasattr(m, "post_operator_norm") else x)
    x, module = b.norm(b.hidden, m.ffn_norm), m.feed_forward
    if hasattr(module, "experts"):
        x = mlp_or_moe(b, x, module, is_sigmoid=True, epsilon=1e-6)
    else:
        x = gated_mlp(b, x, [module.w1, module.w3], module.w2, "silu")
    b.residual(b.norm(x, m.post_ffn_norm) if hasattr(m, "post_ffn_norm") else x)


FAMILY = Family("LFM2, LFM2.5, LFM2-VL", layer, final="embedding_norm")
