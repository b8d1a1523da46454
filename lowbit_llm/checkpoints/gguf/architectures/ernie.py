"""ERNIE 4.5."""

from ..layout import Layout
from ..metadata import Metadata
from ..settings import experts
from ..steps import change


def ernie(get: Metadata) -> Layout:
    return Layout("ernie4_5", {"use_bias": get.has("attn_output.bias")})


def ernie_moe(get: Metadata) -> Layout:
    get.require("expert_weights_norm", True)
    get.ignore("expert_shared_count")  # early files lack it
    width, sparse = get("expert_feed_forward_length"), get.layers_with("ffn_gate_inp.weight")
    settings = experts(get, "moe_num_experts") | {
        "use_bias": get.has("attn_output.bias"),
        "moe_intermediate_size": width,
        "moe_num_shared_experts": get.rows("ffn_up_shexp.weight") // width,
        "moe_layer_interval": get("interleave_moe_layer_step"),
        "moe_layer_start_index": get("leading_dense_block_count", 0),
        "moe_layer_end_index": get.layers - 1 - sparse[::-1].index(True),
    }
    settings["moe_k"] = settings.pop("num_experts_per_tok")
    names = {"exp_probs_b.bias": "mlp.gate.moe_statics.e_score_correction_bias"}
    as_row = change(lambda bias: bias.view(1, -1), "exp_probs_b.bias")
    return Layout("ernie4_5_moe", settings, [as_row], names)


ARCHITECTURES = {"ernie4_5": ernie, "ernie4_5-moe": ernie_moe}
MODEL_TYPES = ("ernie4_5", "ernie4_5_moe")
