"""Qwen3.5's mixtures, which have a shared expert beside the routed ones."""

from dataclasses import replace
from functools import partial

from . import qwen3_5_text

FAMILY = replace(
    qwen3_5_text.FAMILY,
    layer=partial(qwen3_5_text.layer, renormalize=True),
    wrappers=("qwen3_5_moe",),
)
