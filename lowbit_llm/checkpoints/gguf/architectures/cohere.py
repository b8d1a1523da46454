"""Command R, Command A and Cohere's mixtures. Their rotary pairs are neighbours, as in the file."""

from ..layout import Layout, Settings
from ..metadata import Metadata
from ..settings import SIGMOID, SOFTMAX, experts, layer_norms, mlp_layer_types, windows
from ..steps import change


def _logit_scale(get: Metadata) -> Settings:
    return {"logit_scale": get("logit_scale", 0) or 1.0}


def command_r(get: Metadata) -> Layout:
    settings = layer_norms(get, "layer_norm_eps") | _logit_scale(get)
    settings["use_qk_norm"] = get.has("attn_q_norm.weight")
    by_head = change(lambda norm: norm.view(-1, get.head_size), "attn_q_norm", "attn_k_norm")
    return Layout("cohere", settings, [by_head])


def cohere2(get: Metadata) -> Layout:
    settings = layer_norms(get, "layer_norm_eps") | _logit_scale(get) | windows(get, 4)
    return Layout("cohere2", settings)


def cohere2_moe(get: Metadata) -> Layout:
    settings = experts(get, "num_experts", SIGMOID, SOFTMAX) | windows(get, 4, global_first=True)
    rms_epsilon = get("attention.layer_norm_rms_epsilon", None)
    settings |= {
        "rms_norm_eps": rms_epsilon,
        "layer_norm_eps": rms_epsilon or get("attention.layer_norm_epsilon"),
        "intermediate_size": get("expert_feed_forward_length"),
        "prefix_dense_intermediate_size": get("feed_forward_length"),
        "mlp_layer_types": mlp_layer_types(get),
        "num_shared_experts": get("expert_shared_count", 0),
        "expert_selection_fn": "softmax" if get("expert_gating_func", 0) == SOFTMAX else "sigmoid",
        "norm_topk_prob": bool(get("expert_weights_norm", False)),
    }
    return Layout("cohere2_moe", settings | _logit_scale(get))


ARCHITECTURES = {"command-r": command_r, "cohere2": cohere2, "cohere2moe": cohere2_moe}
MODEL_TYPES = ("cohere", "cohere2", "cohere2_moe")
