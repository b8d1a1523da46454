"""Flint, which has RoPE only in the layers with a window."""

from ...leftovers import UnsupportedError
from ..layout import Layout
from ..metadata import Metadata
from ..settings import SIGMOID, dense_layers, experts, windows


def flint(get: Metadata) -> Layout:
    settings = experts(get, "num_experts", SIGMOID) | windows(get, 0)
    slides = [kind == "sliding_attention" for kind in settings["layer_types"]]
    if get.each_layer("attention.rope_pattern", slides) != slides:
        raise UnsupportedError("its layers with RoPE are not those with a window")
    get.ignore("expert_shared_count")  # they are one MLP
    settings |= {
        "moe_intermediate_size": get("expert_feed_forward_length"),
        "shared_expert_intermediate_size": get("expert_shared_feed_forward_length"),
        "norm_topk_prob": bool(get("expert_weights_norm")),
        "mlp_only_layers": dense_layers(get),
    }
    return Layout("flint", settings, modules={"shared_experts": "shared_expert"})


ARCHITECTURES = {"flint": flint}
MODEL_TYPES = ("flint",)
