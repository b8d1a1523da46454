"""Falcon: attention beside the MLP, after one layer norm or one for each."""

from typing import Any

from ..blocks.layers import parallel_layer, serial_layer
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any) -> None:
    if b.config.alibi:
        b.refuse("its attention has ALiBi biases")
    # In transformers 5.17, which has no `scaling`, its own forward caches a key for each query.
    b.common.is_indivisible |= not hasattr(m.self_attention, "scaling")
    scale = m.self_attention.inv_norm_factor
    if not b.config.parallel_attn:
        serial_layer(b, m, scale=scale)
    elif m.first("ln_attn"):
        parallel_layer(b, m, ("ln_attn", "ln_mlp"), scale=scale)
    else:
        parallel_layer(b, m, scale=scale)


FAMILY = Family(
    "Falcon 7B, 40B and 180B, Falcon2",
    layer,
    embedding="word_embeddings",
    layers="h",
    final="ln_f",
    layer_gives_pair=True,
    output_class="BaseModelOutputWithPastAndCrossAttentions",
)
