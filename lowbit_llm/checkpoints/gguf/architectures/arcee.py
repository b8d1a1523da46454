"""Arcee's AFM, and its Trinity mixtures."""

from ..layout import Layout
from ..metadata import Metadata
from ..settings import SIGMOID, experts, windows
from ..steps import rotary_pairs_to_halves

_AFMOE_NAMES = {
    "attn_gate": "self_attn.gate_proj",
    "ffn_norm": "pre_mlp_layernorm",
    "post_ffw_norm": "post_mlp_layernorm",
    "ffn_gate_inp": "mlp.router.gate",
    "exp_probs_b.bias": "mlp.expert_bias",
}


def arcee(get: Metadata) -> Layout:
    return Layout("arcee", {"mlp_bias": get.has("ffn_up.bias")}, [rotary_pairs_to_halves()])


def afmoe(get: Metadata) -> Layout:
    get.require("expert_weights_norm", True)
    settings = experts(get, "num_experts", SIGMOID) | windows(get, 4, get("context_length"))
    settings |= {
        "moe_intermediate_size": get("expert_feed_forward_length"),
        "num_shared_experts": get("expert_shared_count"),
        "num_dense_layers": get("leading_dense_block_count", 0),
        "route_scale": get("expert_weights_scale", 0) or 1.0,
        "mup_enabled": True,  # as in every release; no key says so
    }
    return Layout("afmoe", settings, names=_AFMOE_NAMES)


ARCHITECTURES = {"arcee": arcee, "afmoe": afmoe}
MODEL_TYPES = ("arcee", "afmoe")
