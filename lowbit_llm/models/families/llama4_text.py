"""Llama 4: chunked attention, layers without RoPE, and router shares on the experts' inputs."""

from functools import partial
from typing import Any

import torch

from ...kernels.structs import Pairing
from ..blocks.attention import turn_before_norms
from ..blocks.layers import serial_layer
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any) -> None:
    module, is_chunked = m.self_attn, b.config.layer_types[b.index] == "chunked_attention"
    facts: dict[str, Any] = {"pairing": Pairing.ADJACENT if module.use_rope else None}
    if module.use_rope and module.first("qk_norm"):
        facts = {"prepare": partial(turn_before_norms, pairing=Pairing.ADJACENT), "pairing": None}
    serial_layer(
        b,
        m,
        routing={"is_sigmoid": True, "renormalize": False, "scales_input": True},
        window=b.config.attention_chunk_size if is_chunked else None,
        is_chunked=is_chunked,
        scales_by_position=module.attn_temperature_tuning and not module.use_rope,
        **facts,
    )


def _query_scale(config: Any, positions: torch.Tensor) -> torch.Tensor:
    return 1 + torch.log1p(torch.floor((positions + 1) / config.floor_scale)) * float(
        config.attn_scale
    )


FAMILY = Family("Llama 4 Scout and Maverick", layer, query_scale=_query_scale)
