"""Qwen3-MoE: Qwen3 with a mixture of experts in most or all layers."""

from dataclasses import replace

from ..family import window_of_config
from . import qwen3

FAMILY = replace(
    qwen3.FAMILY, window=window_of_config, renormalizes=lambda router: bool(router.norm_topk_prob)
)
