"""Llama 4's text model. Its rotary pairs are neighbours, as in the file."""

from ..layout import Layout
from ..metadata import Metadata
from ..settings import SIGMOID, experts
from ..steps import stack_experts

_EXPERTS_OF_MAVERICK = 128  # which alone has no QK norm; no key says so


def llama4(get: Metadata) -> Layout:
    is_chunked = get("attention.sliding_window", None) != 0  # MobileLLM-R1 is not
    usual = [not is_chunked or (index + 1) % 4 for index in range(get.layers)]
    get.ignore("interleave_moe_layer_step", "expert_used_count")
    sparse = get.layers_with("ffn_gate_inp.weight")
    settings = {
        "intermediate_size": get("expert_feed_forward_length"),
        "intermediate_size_mlp": get("feed_forward_length"),
        "moe_layers": [index for index, each in enumerate(sparse) if each],
        "use_qk_norm": get("expert_count", 0) != _EXPERTS_OF_MAVERICK,
        "no_rope_layers": [
            int(bool(each)) for each in get.each_layer("attention.rope_pattern", usual)
        ],
        "attention_chunk_size": get("attention.sliding_window", 8192) or None,
        "attn_temperature_tuning": is_chunked,
        **(experts(get, "num_local_experts", SIGMOID) if any(sparse) else {}),
    }
    modules = {"mlp": "feed_forward", "gate": "router", "shared_experts": "shared_expert"}
    return Layout("llama4_text", settings, [stack_experts(transposed=True)], modules=modules)


ARCHITECTURES = {"llama4": llama4}
MODEL_TYPES = ("llama4_text",)
