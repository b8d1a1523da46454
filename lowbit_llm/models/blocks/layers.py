"""Whole layers that many families share."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..builder import Builder, Pending, Rows
from .attention import attention
from .mlp import mlp_or_moe

Block = Callable[..., Pending]  # takes the builder, its input, its module and any facts


class Norms(NamedTuple):
    """The names of a layer's norms. The defaults are Llama's."""

    before_mixer: str | None = "input_layernorm"
    after_mixer: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None


PRE_NORMS = Norms()
POST_NORMS = Norms(None, "post_attention_layernorm", None, "post_feedforward_layernorm")
SANDWICH = POST_NORMS._replace(
    before_mixer="input_layernorm", before_mlp="pre_feedforward_layernorm"
)


def _modules(m: Any) -> tuple[Any, Any]:
    """Those of the mixer and of the MLP."""
    mixer = m.first("self_attention", "attention", "linear_attn", "mamba") or m.self_attn
    return mixer, m.first("feed_forward") or m.mlp


def serial_layer(
    b: Builder,
    m: Any,
    mixer: Block = attention,
    routing: Mapping[str, Any] | None = None,
    *,
    norms: Norms = PRE_NORMS,
    feed_forward: Block = mlp_or_moe,
    residual_scale: float = 1.0,
    **facts: Any,
) -> None:
    """Llama's layer: attention with these facts, and then an MLP or a mixture."""

    def add(
        block: Block, module: Any, before: str | None, after: str | None, settings: Any
    ) -> None:
        x: Rows = b.norm(b.hidden, getattr(m, before)) if before else b.hidden
        x = block(b, x, module, **settings)
        b.residual(b.norm(x, getattr(m, after)) if after else x, residual_scale)

    first, second = _modules(m)
    add(mixer, first, norms.before_mixer, norms.after_mixer, facts)
    add(feed_forward, second, norms.before_mlp, norms.after_mlp, routing or {})


def windowed_layer(b: Builder, m: Any, **facts: Any) -> None:
    """The same, with the window that the attention has, or else the config's for all layers."""
    owner = m.self_attn if hasattr(m.self_attn, "sliding_window") else b.config
    serial_layer(b, m, window=owner.first("sliding_window"), **facts)


def sandwich_layer(b: Builder, m: Any, **facts: Any) -> None:
    """Gemma 2's layer, which normalizes the outputs of attention and the MLP too."""
    windowed_layer(b, m, norms=SANDWICH, **facts)


def parallel_layer(
    b: Builder,
    m: Any,
    norms: tuple[str, str] = ("input_layernorm", "input_layernorm"),
    feed_forward: Block = mlp_or_moe,
    **facts: Any,
) -> None:
    """GPT-NeoX's layer: attention and the MLP both read the layer's input, after these norms."""
    (first, second), inputs = _modules(m), [b.norm(b.hidden, getattr(m, name)) for name in norms]
    attended = attention(b, inputs[0], first, **facts)
    b.residual(b.sum(feed_forward(b, inputs[1], second), attended))
