"""Groups of config fields that several architectures read alike."""

from ..leftovers import UnsupportedError
from .layout import OMITTED, Settings
from .metadata import Metadata
from .rope import read_rope

SOFTMAX, SIGMOID, SOFTMAX_OF_CHOSEN = 1, 2, 3  # values of expert_gating_func


def partial_rope(get: Metadata) -> Settings:
    share = get("rope.dimension_count", get.head_size) / get.head_size
    return {"rope_parameters": read_rope(get) | {"partial_rotary_factor": share}}


def rope_by_layer_type(get: Metadata) -> Settings:
    """Scaled in the global layers, and plain in those with a window."""
    scaled = read_rope(get)
    if scaled["rope_type"] == "yarn" and (factor := get("rope.scaling.yarn_attn_factor", 0)):
        scaled["attention_factor"] = factor
    plain = {"rope_type": "default", "rope_theta": get("rope.freq_base_swa", scaled["rope_theta"])}
    return {"full_attention": scaled, "sliding_attention": plain}


def key_value_heads(get: Metadata) -> int:
    """Of the layers that attend. The others have 0."""
    counts = set(get.each_layer("attention.head_count_kv", 0)) - {0}
    if len(counts) > 1:
        raise UnsupportedError(
            f"its {get.architecture}.attention.head_count_kv differs between layers"
        )
    return int(counts.pop() if counts else get("attention.head_count"))


def mlp_layer_types(get: Metadata) -> list[str]:
    """By the routers. The converter miscounts dense layers if a config lists each layer's kind."""
    get.ignore("leading_dense_block_count")
    return ["sparse" if each else "dense" for each in get.layers_with("ffn_gate_inp.weight")]


def layer_norms(get: Metadata, name: str) -> Settings:
    """For norms that subtract the mean. `name` is the config's field for their epsilon."""
    return {"rms_norm_eps": OMITTED, name: get("attention.layer_norm_epsilon")}


def windows(get: Metadata, period: int, default: int = 0, global_first: bool = False) -> Settings:
    """The last (or first) of each `period` layers sees everything. Without a window, all do."""
    window = get("attention.sliding_window", default)
    slides = get.by_layer("attention.sliding_window_pattern", period)
    if not isinstance(slides, list):
        slides = [
            not slides or (index + (not global_first)) % slides for index in range(get.layers)
        ]
    return {
        "sliding_window": window or get("context_length"),
        "layer_types": [
            "sliding_attention" if window and each else "full_attention"
            for each in slides[: get.layers]
        ],
    }


def experts(get: Metadata, count: str, *gating: int) -> Settings:
    """`count` is the config's field for their number, and `gating` the functions that it runs."""
    get.require("expert_gating_func", 0, *gating or [SOFTMAX])
    return {count: get("expert_count"), "num_experts_per_tok": get("expert_used_count")}


def dense_layers(get: Metadata) -> list[int]:
    return [index for index, kind in enumerate(mlp_layer_types(get)) if kind == "dense"]


def prediction_layers(get: Metadata) -> int:
    """The converter declares those of the config, even if the checkpoint lacks them."""
    return get("nextn_predict_layers", 0) if get.has("nextn.eh_proj.weight") else 0


def grouped_experts(get: Metadata, *gating: int) -> Settings:
    """As DeepSeek's configs have them: groups, shared experts, and dense first layers."""
    groups, used = get("expert_group_count", 0) or 1, get("expert_group_used_count", 0) or 1
    if get("expert_count") % groups or used > groups:
        raise ValueError(f"it uses {used} of {groups} groups of {get('expert_count')} experts")
    return experts(get, "n_routed_experts", *gating) | {
        "n_shared_experts": get("expert_shared_count"),
        "moe_intermediate_size": get("expert_feed_forward_length"),
        "first_k_dense_replace": len(dense_layers(get)),
        "num_nextn_predict_layers": prediction_layers(get),
        "routed_scaling_factor": get("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": get("expert_weights_norm", False),
        "n_group": groups,
        "topk_group": used,
    }
