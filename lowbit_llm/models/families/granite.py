"""Granite: Llama with multipliers on the embeddings, the residuals and the logits."""

from typing import Any

from ...kernels.structs import Pairing
from ..blocks.attention import attention
from ..blocks.mlp import gated_mlp, mlp, mlp_or_moe
from ..blocks.recurrent import mamba2
from ..builder import Builder, Pending, Rows
from ..family import Family


def _feed_forward(b: Builder, x: Rows, m: Any) -> Pending:
    if hasattr(m, "mlp"):
        return mlp(b, x, m.mlp)
    x, parts = b.rows(x), []
    if mixture := m.first("block_sparse_moe"):
        parts.append(mlp_or_moe(b, x, mixture))
    if shared := m.first("shared_mlp"):
        parts.append(
            gated_mlp(b, x, [shared.input_linear], shared.output_linear, shared.activation)
        )
    return b.sum(*parts)


def layer(b: Builder, m: Any, has_rope: bool = True) -> None:
    x = b.norm(b.hidden, m.input_layernorm)
    if m.first("mamba"):
        x = mamba2(b, x, m.mamba)
    else:
        pairing = Pairing.HALVES if has_rope and b.decoder.rotary_emb else None
        x = attention(
            b, x, m.self_attn, pairing=pairing, window=m.self_attn.first("sliding_window")
        )
    b.residual(x, m.residual_multiplier)
    x = _feed_forward(b, b.norm(b.hidden, m.post_attention_layernorm), m)
    b.residual(x, m.residual_multiplier)


FAMILY = Family(
    "Granite 3, Granite 4.1",
    layer,
    start=lambda decoder, embeddings: embeddings * decoder.embedding_multiplier,
    logits=lambda config, logits: logits / config.logits_scaling,
)
