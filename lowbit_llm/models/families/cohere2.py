"""Command A: Command R with windows, and RoPE only in the layers that have one."""

from dataclasses import replace
from typing import Any

from ...kernels.structs import Pairing
from ..blocks.layers import parallel_layer
from ..builder import Builder
from . import cohere


def layer(b: Builder, m: Any, **facts: Any) -> None:
    module = m.self_attn
    is_turned = module.sliding_window is not None or module.first("force_rope")
    pairing = Pairing.ADJACENT if is_turned else None
    parallel_layer(b, m, window=module.sliding_window, pairing=pairing, **facts)


FAMILY = replace(cohere.FAMILY, known_as="Command R7B, Command A, Tiny Aya", layer=layer)
