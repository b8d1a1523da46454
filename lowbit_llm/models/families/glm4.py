"""GLM-4-0414: GLM with norms on the outputs of attention and the MLP."""

from typing import Any

from ...kernels.structs import Pairing
from ..blocks.attention import attention
from ..blocks.mlp import mlp
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any) -> None:
    x = attention(b, b.norm(b.hidden, m.input_layernorm), m.self_attn, pairing=Pairing.ADJACENT)
    b.residual(b.norm(x, m.post_self_attn_layernorm))
    x = mlp(b, b.norm(b.hidden, m.post_attention_layernorm), m.mlp)
    b.residual(b.norm(x, m.post_mlp_layernorm))


FAMILY = Family("GLM-4-0414, GLM-Z1", layer)
