"""EXAONE 3, 4 and K-EXAONE. Where some layers have a window, the others have no RoPE."""

from ..layout import Layout
from ..metadata import Metadata
from ..settings import SIGMOID, grouped_experts, mlp_layer_types, windows

_LAYERS_OF_32B = 64


def exaone4(get: Metadata) -> Layout:
    window = get("attention.sliding_window", 4096 if get.layers == _LAYERS_OF_32B else 0)
    settings = windows(get, 4, window) | {"sliding_window": window or None}
    return Layout("exaone4", settings, names={"post_ffw_norm": "post_feedforward_layernorm"})


def exaone_moe(get: Metadata) -> Layout:
    settings = grouped_experts(get, SIGMOID) | windows(get, 4, 128)
    settings["num_experts"] = settings.pop("n_routed_experts")
    settings["num_shared_experts"] = settings.pop("n_shared_experts")
    settings["mlp_layer_types"] = mlp_layer_types(get)
    return Layout("exaone_moe", settings)


ARCHITECTURES = {
    "exaone": lambda get: Layout("llama"),
    "exaone4": exaone4,
    "exaone-moe": exaone_moe,
}
MODEL_TYPES = ("exaone4", "exaone_moe", "exaone")
