"""Qwen1.5-MoE and Qwen2-57B."""

from ..layout import Layout
from ..metadata import Metadata
from ..settings import experts
from .qwen import SHARED_EXPERT_NAMES, SHARED_GATE_AS_ROW


def qwen2_moe(get: Metadata) -> Layout:
    sparse = get.layers_with("ffn_gate_inp.weight")
    settings = experts(get, "num_experts") | {
        # Early files have no keys for the two widths.
        "moe_intermediate_size": get.columns("ffn_down_exps.weight"),
        "shared_expert_intermediate_size": get.columns("ffn_down_shexp.weight"),
        "norm_topk_prob": bool(get("expert_weights_norm", False)),
        "mlp_only_layers": [index for index, each in enumerate(sparse) if not each],
        "qkv_bias": get.has("attn_q.bias") or get.has("attn_qkv.bias"),
    }
    return Layout("qwen2_moe", settings, [SHARED_GATE_AS_ROW], SHARED_EXPERT_NAMES)


ARCHITECTURES = {"qwen2moe": qwen2_moe}
MODEL_TYPES = ("qwen2_moe",)
