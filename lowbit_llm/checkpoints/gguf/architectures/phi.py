"""Microsoft's Phi models."""

from ..layout import Layout
from ..metadata import Metadata
from ..settings import partial_rope
from ..steps import join


def phi3(get: Metadata) -> Layout:
    original = get("rope.scaling.original_context_length", get("context_length"))
    settings = partial_rope(get) | {
        "sliding_window": get("attention.sliding_window", 0) or None,
        "original_max_position_embeddings": original,
    }
    names = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
    return Layout("phi3", settings, [join("ffn_up", "ffn_gate", "ffn_up")], names)


ARCHITECTURES = {"phi3": phi3}
