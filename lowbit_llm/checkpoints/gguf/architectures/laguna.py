"""Laguna, whose windowed layers have their own RoPE and number of heads."""

from ..layout import Layout
from ..metadata import Metadata
from ..settings import SIGMOID, experts, mlp_layer_types, rope_by_layer_type, windows


def laguna(get: Metadata) -> Layout:
    heads, rope = get.each_layer("attention.head_count"), rope_by_layer_type(get)
    for kind, key in (("full", "rope.dimension_count"), ("sliding", "rope.dimension_count_swa")):
        rope[f"{kind}_attention"]["partial_rotary_factor"] = get(key, get.head_size) / get.head_size
    get.require("expert_weights_norm", True)
    get.require("expert_shared_count", 1)
    settings = experts(get, "num_experts", SIGMOID) | windows(get, 4, global_first=True)
    settings |= {
        "num_attention_heads": heads[0],
        "num_attention_heads_per_layer": heads,
        "rope_parameters": rope,
        "gating": "per-head" if get.rows("blk.0.attn_gate.weight") == heads[0] else "per-element",
        "mlp_layer_types": mlp_layer_types(get),
        "moe_intermediate_size": get("expert_feed_forward_length"),
        "shared_expert_intermediate_size": get("expert_shared_feed_forward_length"),
        "moe_routed_scaling_factor": get("expert_weights_scale", 0) or 1.0,
    }
    return Layout("laguna", settings, names={"attn_gate": "self_attn.g_proj"})


ARCHITECTURES = {"laguna": laguna}
MODEL_TYPES = ("laguna",)
