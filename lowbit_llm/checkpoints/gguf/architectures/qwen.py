"""Qwen2 to Qwen3.5."""

from functools import partial

from ...origin import KEEPS_TOKENIZER
from ..delta_net import take_delta_net
from ..layout import MLP_PARTS, Layout, Settings, Step
from ..metadata import Metadata
from ..settings import dense_layers, experts, partial_rope, prediction_layers
from ..steps import change

SHARED_EXPERT_NAMES = {
    **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in MLP_PARTS},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
SHARED_GATE_AS_ROW = change(
    lambda gate: gate[None] if gate.dim() == 1 else gate, "ffn_gate_inp_shexp.weight"
)


def routed_experts(get: Metadata) -> Settings:
    return experts(get, "num_experts") | {
        "moe_intermediate_size": get("expert_feed_forward_length"),
        "norm_topk_prob": bool(get("expert_weights_norm", True)),
    }


def with_gated_shared_expert(get: Metadata) -> Settings:
    width = get("expert_shared_feed_forward_length", 0) or get("feed_forward_length")
    return routed_experts(get) | {
        "intermediate_size": get("feed_forward_length", 0) or width,
        "shared_expert_intermediate_size": width,
    }


def qwen3(get: Metadata) -> Layout:
    """Also the text of Qwen3-VL: without images its three position axes are one."""
    get.ignore("n_deepstack_layers")
    if not get("expert_count", 0):
        return Layout("qwen3")
    return Layout("qwen3_moe", routed_experts(get) | {"mlp_only_layers": dense_layers(get)})


def delta_nets(get: Metadata) -> Settings:
    key_heads, heads = get("ssm.group_count"), get("ssm.time_step_rank")
    values = get("ssm.inner_size")
    if not 0 < heads <= values or heads % key_heads or values % heads:
        raise ValueError(f"its {heads} value heads do not fit ssm.group_count or ssm.inner_size")
    period = get("full_attention_interval", 4)
    usual = [(index + 1) % period for index in range(get.layers)]
    settings = {
        "layer_types": [
            "linear_attention" if is_recurrent else "full_attention"
            for is_recurrent in get.each_layer("attention.recurrent_layers", usual)
        ],
        "linear_conv_kernel_dim": get("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": heads,
        "linear_key_head_dim": get("ssm.state_size"),
        "linear_value_head_dim": values // heads,
        "mtp_num_hidden_layers": prediction_layers(get),
        **partial_rope(get),
    }
    if sections := get.by_layer("rope.dimension_sections", None):
        settings["rope_parameters"] |= {"mrope_section": sections[:3], "mrope_interleaved": True}
    return settings


def _hybrid(get: Metadata, model_type: str, settings: Settings) -> Layout:
    steps: list[Step] = [
        partial(take_delta_net, is_tiled=get.architecture != "qwen3next"),
        SHARED_GATE_AS_ROW,
    ]
    norms = r"(?!linear_attn\.).*norm\.weight"
    settings = delta_nets(get) | settings
    return Layout(model_type, settings, steps, SHARED_EXPERT_NAMES, offset_norms=norms)


def qwen35_moe(get: Metadata) -> Layout:
    get.require("expert_weights_norm", True)
    return _hybrid(get, "qwen3_5_moe_text", with_gated_shared_expert(get) | {KEEPS_TOKENIZER: True})


def qwen3_next(get: Metadata) -> Layout:
    """Qwen3-Next's class has one matrix for attn_qkv and attn_gate, so it cannot hold them in two
    types without rounding again. Qwen3.5's keeps them apart, and computes the same."""
    types = {name: tensor.tensor_type for name, tensor in get.file.tensors.items()}
    is_mixed = any(
        types.get(name.replace("attn_gate", "attn_qkv"), kind) != kind
        for name, kind in types.items()
    )
    if is_mixed and get("expert_weights_norm", True):
        return qwen35_moe(get)
    return _hybrid(get, "qwen3_next", with_gated_shared_expert(get))


ARCHITECTURES = {
    **dict.fromkeys(("qwen2", "qwen2vl"), lambda get: Layout("qwen2")),
    **dict.fromkeys(("qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"), qwen3),
    "qwen3next": qwen3_next,
    "qwen35": lambda get: _hybrid(get, "qwen3_5_text", {}),
    "qwen35moe": qwen35_moe,
}
MODEL_TYPES = (
    "qwen2",
    "qwen2_vl_text",
    "qwen2_5_vl_text",
    "qwen3",
    "qwen3_moe",
    "qwen3_vl_text",
    "qwen3_vl_moe_text",
    "qwen3_next",
    "qwen3_5_text",
    "qwen3_5_moe_text",
)
