"""GPT-NeoX: attention beside the MLP or before it, each after its own layer norm."""

from typing import Any

from ..blocks.layers import parallel_layer, serial_layer
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any) -> None:
    if m.use_parallel_residual:
        parallel_layer(b, m, ("input_layernorm", "post_attention_layernorm"))
    else:
        serial_layer(b, m)


FAMILY = Family(
    "GPT-NeoX-20B, Pythia, Dolly 2, RedPajama-INCITE",
    layer,
    embedding="embed_in",
    final="final_layer_norm",
)
