"""Hunyuan. The converter folds the alpha of its dynamic RoPE into the base."""

from ..layout import Layout
from ..metadata import Metadata
from ..settings import SIGMOID, experts, mlp_layer_types, prediction_layers

_NAMES = {"attn_q_norm": "self_attn.query_layernorm", "attn_k_norm": "self_attn.key_layernorm"}


def hunyuan_moe(get: Metadata) -> Layout:
    get.require("expert_weights_norm", True)
    get.require("expert_shared_count", 1)
    get.require("expert_feed_forward_length", get("feed_forward_length"))
    settings = experts(get, "num_experts")
    settings["moe_topk"] = settings.pop("num_experts_per_tok")
    names = _NAMES | {"ffn_gate_inp": "mlp.gate.wg"}
    return Layout("hunyuan_v1_moe", settings, names=names, modules={"shared_experts": "shared_mlp"})


def hy_v3(get: Metadata) -> Layout:
    get.require("expert_weights_norm", True)
    width = get("expert_feed_forward_length")
    settings = experts(get, "num_experts", SIGMOID) | {
        "moe_intermediate_size": width,
        "num_shared_experts": get("expert_shared_feed_forward_length") // width,
        "router_scaling_factor": get("expert_weights_scale", 0) or 1.0,
        "mlp_layer_types": mlp_layer_types(get),
        "num_nextn_predict_layers": prediction_layers(get),
    }
    names = dict.fromkeys(("exp_probs_b", "exp_probs_b.bias"), "mlp.e_score_correction_bias")
    return Layout("hy_v3", settings, names=names)


ARCHITECTURES = {
    "hy_v3": hy_v3,
    "hunyuan-dense": lambda get: Layout("hunyuan_v1_dense", names=_NAMES),
    "hunyuan-moe": hunyuan_moe,
}
MODEL_TYPES = ("hunyuan_v1_dense", "hunyuan_v1_moe", "hy_v3")
