"""Whole layers that many families share."""

from collections.abc import Callable, Mapping
from typing import Any

from ..builder import Builder, Pending
from .attention import attention
from .mlp import mlp_or_moe


def pre_norm_layer(
    b: Builder,
    m: Any,
    mixer: Callable[..., Pending] = attention,
    routing: Mapping[str, Any] | None = None,
    **facts: Any,
) -> None:
    """Llama's layer: attention with these facts and then an MLP or a mixture, each after a norm."""
    b.residual(mixer(b, b.norm(b.hidden, m.input_layernorm), m.self_attn, **facts))
    b.residual(mlp_or_moe(b, b.norm(b.hidden, m.post_attention_layernorm), m.mlp, **routing or {}))


def windowed_layer(b: Builder, m: Any, **facts: Any) -> None:
    """The same, with the window that the attention has, or else the config's for all layers."""
    owner = m.self_attn if hasattr(m.self_attn, "sliding_window") else b.config
    pre_norm_layer(b, m, window=owner.first("sliding_window"), **facts)


def sandwich_layer(b: Builder, m: Any, **facts: Any) -> None:
    """Gemma 2's layer, which normalizes the outputs of attention and the MLP too."""
    x, window = b.norm(b.hidden, m.input_layernorm), m.self_attn.sliding_window
    x = attention(b, x, m.self_attn, window=window, **facts)
    b.residual(b.norm(x, m.post_attention_layernorm))
    x = mlp_or_moe(b, b.norm(b.hidden, m.pre_feedforward_layernorm), m.mlp)
    b.residual(b.norm(x, m.post_feedforward_layernorm))
