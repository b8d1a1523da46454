"""Muse Glimmer: Gemma 2's norms, weightless norms of heads and embeddings, and an output gate."""

from typing import Any

import torch

from ...kernels.structs import Pairing
from ..blocks.layers import sandwich_layer
from ..builder import Builder
from ..family import Family, capped


def layer(b: Builder, m: Any) -> None:
    module, pairing = m.self_attn, Pairing.HALVES if b.config.layer_rope_theta[b.index] else None
    scale = module.scaling * module.qk_scale_factor
    sandwich_layer(b, m, gate=module.gate_proj, pairing=pairing, scale=scale)


def _logits(config: Any, logits: torch.Tensor) -> torch.Tensor:
    text = config.get_text_config()
    return capped(logits * text.output_multiplier, text.final_logit_softcapping)


FAMILY = Family(
    "Muse Glimmer",
    layer,
    outer_norms=("embed_tokens.embed_norm",),
    ending=lambda b, module: b.norm(b.hidden, module, weight_offset=0.0),
    norm_weight_offset=1.0,
    logits=_logits,
)
