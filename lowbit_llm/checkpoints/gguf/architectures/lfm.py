"""LFM2 and LFM3, most of whose layers are short convolutions."""

from ...leftovers import UnsupportedError
from ..layout import OMITTED, Layout, Settings
from ..metadata import Metadata
from ..settings import SIGMOID, experts, key_value_heads
from ..steps import change

_NAMES = {
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_down": "feed_forward.w2",
    "ffn_up": "feed_forward.w3",
    "exp_probs_b.bias": "feed_forward.expert_bias",
    **{f"shortconv.{x}": f"conv.{x}" for x in ("conv", "in_proj", "out_proj")},
}
_LFM2_NAMES = {
    "attn_output": "self_attn.out_proj",
    **{f"attn_{x}_norm": f"self_attn.{x}_layernorm" for x in "qk"},
}
_LFM3_NAMES = {
    "attn_gate": "self_attn.g_proj",
    "post_attention_norm": "post_operator_norm",
    "post_ffw_norm": "post_ffn_norm",
}
_NEVER_TURNS = 1e29  # a frequency that is divided by more is as good as zero


def _layout(get: Metadata, model_type: str, settings: Settings, names: dict[str, str]) -> Layout:
    attends = get.each_layer("attention.head_count_kv")
    common = {
        "layer_types": ["full_attention" if each else "conv" for each in attends],
        "num_key_value_heads": key_value_heads(get),
        "rms_norm_eps": OMITTED,
        "norm_eps": get("attention.layer_norm_rms_epsilon"),
        "conv_L_cache": get("shortconv.l_cache"),
        "conv_bias": get.has("shortconv.conv.bias"),
    }
    return Layout(
        model_type,
        common | settings,
        [change(lambda taps: taps[:, None], "shortconv.conv.weight")],
        _NAMES | names,
        {"mlp": "feed_forward"},
        top_names=dict.fromkeys(("token_embd_norm", "output_norm"), "model.embedding_norm"),
    )


def lfm2(get: Metadata) -> Layout:
    return _layout(get, "lfm2", {"block_auto_adjust_ff_dim": False}, _LFM2_NAMES)


def lfm2_moe(get: Metadata) -> Layout:
    settings = experts(get, "num_experts", SIGMOID) | {
        "moe_intermediate_size": get("expert_feed_forward_length"),
        "num_dense_layers": get("leading_dense_block_count", 0),
        "use_expert_bias": get.has("exp_probs_b.bias"),
        "routed_scaling_factor": get("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": bool(get("expert_weights_norm", True)),
    }
    return _layout(get, "lfm2_moe", settings, _LFM2_NAMES)


def _share_that_turns(get: Metadata) -> float:
    """The file stops the slower frequencies of global layers by dividing them."""
    table = get.file.tensors.get("rope_freqs.weight")
    divisors = [1.0] if table is None else table.data[:1024].tolist()
    turning = divisors.count(1)
    if not all(each > _NEVER_TURNS for each in divisors[turning:]):
        raise UnsupportedError("its rope_freqs rescales frequencies")
    return turning / len(divisors)


def lfm3(get: Metadata) -> Layout:
    attends = get.each_layer("attention.head_count_kv")
    slides = get.each_layer("attention.sliding_window_pattern")
    settings = {
        "layer_types": [
            "conv" if not heads else "sliding_attention" if window else "full_attention"
            for heads, window in zip(attends, slides, strict=True)
        ],
        "sliding_window": get("attention.sliding_window"),
        "use_sandwich_norm": get.has("post_ffw_norm.weight"),
        "use_attention_gate": get.has("attn_gate.weight"),
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": get("rope.freq_base_swa")},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": get("rope.freq_base"),
                "partial_rotary_factor": _share_that_turns(get),
            },
        },
    }
    return _layout(get, "lfm3", settings, _LFM3_NAMES)


ARCHITECTURES = {"lfm2": lfm2, "lfm2moe": lfm2_moe, "lfm3": lfm3}
MODEL_TYPES = ("lfm2", "lfm2_moe", "lfm3")
