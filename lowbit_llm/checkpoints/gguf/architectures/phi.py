"""Phi-1 to Phi-4, and Phi-3.5-MoE."""

from ..layout import Layout
from ..metadata import Metadata
from ..rope import read_rope
from ..settings import experts, layer_norms, partial_rope
from ..steps import join

_PHI2_NAMES = {
    "attn_output": "self_attn.dense",
    **{f"attn_{x}_norm": f"self_attn.{x}_layernorm" for x in "qk"},
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}


def phi2(get: Metadata) -> Layout:
    get.ignore("feed_forward_length", "attention.head_count_kv")  # the converter assumes them
    keys = get.rows("attn_k.weight") or get("embedding_length")
    settings = layer_norms(get, "layer_norm_eps") | partial_rope(get)
    settings |= {
        "intermediate_size": get.rows("ffn_up.weight"),
        "num_key_value_heads": keys // get.head_size,
        "qk_layernorm": get.has("attn_q_norm.weight"),
    }
    return Layout(
        "phi", settings, names=_PHI2_NAMES, top_names={"output_norm": "model.final_layernorm"}
    )


def phi3(get: Metadata) -> Layout:
    original = get("rope.scaling.original_context_length", get("context_length"))
    settings = partial_rope(get) | {
        "sliding_window": get("attention.sliding_window", 0) or None,
        "original_max_position_embeddings": original,
    }
    names = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
    return Layout("phi3", settings, [join("ffn_up", "ffn_gate", "ffn_up")], names)


def phimoe(get: Metadata) -> Layout:
    rope = read_rope(get)
    if rope["rope_type"] != "default":
        rope |= dict.fromkeys(("short_mscale", "long_mscale"), rope.get("attention_factor", 1.0))
    settings = experts(get, "num_local_experts") | {
        "rope_parameters": rope,
        "sliding_window": get("attention.sliding_window", 0) or None,
        "lm_head_bias": "output.bias" in get.file.tensors,
    }
    return Layout("phimoe", settings, names={"ffn_gate_inp": "mlp.router"})


ARCHITECTURES = {"phi2": phi2, "phimoe": phimoe, "phi3": phi3}
MODEL_TYPES = ("phi", "phi3", "phimoe")
