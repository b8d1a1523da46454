"""Gemma 2 and 3."""

from ..layout import Layout
from ..metadata import Metadata
from ..rope import read_rope
from ..settings import windows

NAMES = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}


def _query_scalar(get: Metadata, layers_of_27b: int) -> int:
    """Converters write no attention scale. llama.cpp knows the one exception by its depth too."""
    wide = get("embedding_length") // get("attention.head_count")
    scalar: int = wide if get.layers == layers_of_27b else get.head_size
    if scale := get("attention.scale", 0):
        scalar = round(scale**-2)
        if abs(scale * scalar**0.5 - 1) > 1e-5:
            get.require("attention.scale", 0)
    return scalar


def gemma(get: Metadata) -> Layout:
    return Layout("gemma", offset_norms=r".*norm\.weight")


def gemma2(get: Metadata) -> Layout:
    settings = windows(get, 2, 4096) | {
        "query_pre_attn_scalar": _query_scalar(get, 46),
        "attn_logit_softcapping": get("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": get("final_logit_softcapping", 30.0) or None,
    }
    return Layout("gemma2", settings, names=NAMES, offset_norms=r".*norm\.weight")


def gemma3(get: Metadata) -> Layout:
    local = {"rope_type": "default", "rope_theta": get("rope.freq_base_swa", 10000.0)}
    settings = windows(get, 6) | {
        "query_pre_attn_scalar": _query_scalar(get, 62),
        "rope_parameters": {"full_attention": read_rope(get, 1e6), "sliding_attention": local},
        "final_logit_softcapping": get("final_logit_softcapping", 0) or None,
    }
    return Layout("gemma3_text", settings, names=NAMES, offset_norms=r".*norm\.weight")


ARCHITECTURES = {"gemma": gemma, "gemma2": gemma2, "gemma3": gemma3}
MODEL_TYPES = ("gemma", "gemma2", "gemma3_text")
