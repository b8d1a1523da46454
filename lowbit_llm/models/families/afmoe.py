"""Trinity: four norms, an output gate, and RoPE only in the layers with a window."""

from typing import Any

import torch

from ...kernels.structs import Pairing
from ..blocks.layers import Norms, windowed_layer
from ..builder import Builder
from ..family import Family

_NORMS = Norms(
    "input_layernorm", "post_attention_layernorm", "pre_mlp_layernorm", "post_mlp_layernorm"
)


def layer(b: Builder, m: Any) -> None:
    pairing = Pairing.HALVES if m.self_attn.is_local_attention else None
    windowed_layer(b, m, norms=_NORMS, gate=m.self_attn.gate_proj, pairing=pairing)


def _start(decoder: Any, embeddings: torch.Tensor) -> torch.Tensor:
    return embeddings * float(decoder.config.hidden_size**0.5 if decoder.config.mup_enabled else 1)


FAMILY = Family("Trinity Nano, Mini and Large", layer, start=_start)
