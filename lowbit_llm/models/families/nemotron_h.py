"""Nemotron-H: each block is one of Mamba 2, attention without RoPE, an MLP, or experts."""

from functools import partial
from typing import Any

from ..blocks.attention import attention
from ..blocks.mlp import mlp, mlp_or_moe, routed_experts, router_scores, routing_of
from ..blocks.recurrent import mamba2
from ..builder import Builder, Pending, Rows
from ..family import Family


def _mixture(b: Builder, x: Rows, module: Any) -> Pending:
    """The routed experts may work in a narrower latent space."""
    if not b.config.moe_latent_size:
        return mlp_or_moe(b, x, module)
    x = b.rows(x)
    latent, scores = b.rows(b.project(x, module.fc1_latent_proj)), router_scores(b, x, module.gate)
    routed = routed_experts(b, latent, scores, module.experts, **routing_of(module, module.gate))
    return b.sum(b.project(routed, module.fc2_latent_proj), mlp(b, x, module.shared_experts))


_MIXERS: dict[str, Any] = {
    "linear_attention": mamba2,
    "full_attention": partial(attention, pairing=None),
    "mlp": mlp,
    "moe": _mixture,
}


def layer(b: Builder, m: Any) -> None:
    b.residual(_MIXERS[m.block_type](b, b.norm(b.hidden, m.norm), m.mixer))


FAMILY = Family(
    "Nemotron-H, Nemotron Nano 2, Nemotron 3 Nano, Super and Ultra",
    layer,
    embedding="embeddings",
    final="norm_f",
)
