"""MiMo-V2-Flash."""

from ...leftovers import UnsupportedError
from ..layout import Layout
from ..metadata import Metadata
from ..settings import SIGMOID, experts, mlp_layer_types, rope_by_layer_type, windows


def _global_key_heads(get: Metadata, layer_types: list[str]) -> int:
    """transformers gives the layers with a window twice as many."""
    pairs = zip(get.each_layer("attention.head_count_kv"), layer_types, strict=True)
    counts = {heads / (2 if kind == "sliding_attention" else 1) for heads, kind in pairs}
    if len(counts) != 1:
        raise UnsupportedError("its layers with a window do not have twice the others' key heads")
    return int(counts.pop())


def mimo2(get: Metadata) -> Layout:
    settings, rope = (
        experts(get, "n_routed_experts", SIGMOID) | windows(get, 0),
        rope_by_layer_type(get),
    )
    for each in rope.values():
        # transformers rounds the product down, so a third must not fall just short.
        each["partial_rotary_factor"] = min(
            (get("rope.dimension_count") + 0.5) / get.head_size, 1.0
        )
    settings |= {
        "rope_parameters": rope,
        "num_key_value_heads": _global_key_heads(get, settings["layer_types"]),
        "v_head_dim": get("attention.value_length"),
        "attention_value_scale": get("attention.value_scale", 0) or 1.0,
        "mlp_layer_types": mlp_layer_types(get),
        "moe_intermediate_size": get("expert_feed_forward_length"),
        "routed_scaling_factor": get("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": bool(get("expert_weights_norm", True)),
    }
    return Layout("mimo_v2_flash", settings)


ARCHITECTURES = {"mimo2": mimo2}
MODEL_TYPES = ("mimo_v2_flash",)
