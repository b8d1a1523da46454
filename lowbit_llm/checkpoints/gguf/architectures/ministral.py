"""Ministral 3, and the text model of Mistral Small 3."""

from ..layout import Layout
from ..metadata import Metadata
from ..rope import read_rope
from ..steps import rotary_pairs_to_halves


def mistral3(get: Metadata) -> Layout:
    rope, beta = read_rope(get), get("attention.temperature_scale", None)
    if multiplier := get("rope.scaling.yarn_log_multiplier", 0):
        get.require("rope.scaling.attn_factor", 1)
        rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    if beta is not None:  # queries grow with their position
        original = get("rope.scaling.original_context_length", 0) or get("context_length")
        rope |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": original}
    settings = {"rope_parameters": rope, "sliding_window": None}
    return Layout("mistral" if beta is None else "ministral3", settings, [rotary_pairs_to_halves()])


ARCHITECTURES = {"mistral3": mistral3}
MODEL_TYPES = ("ministral3",)
