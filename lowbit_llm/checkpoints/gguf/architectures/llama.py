"""Llama, and what the converter writes under its name or in its way."""

from ..layout import Layout
from ..metadata import Metadata
from ..settings import experts
from ..steps import rotary_pairs_to_halves


def llama(get: Metadata) -> Layout:
    steps = [rotary_pairs_to_halves()]
    if get("expert_count", 0):
        get.require("expert_weights_norm", True)
        return Layout("mixtral", experts(get, "num_local_experts"), steps)
    return Layout("llama", {"mlp_bias": get.has("ffn_up.bias")}, steps)


def smollm3(get: Metadata) -> Layout:
    pattern = get.by_layer("attention.rope_pattern", get.by_layer("rope.pattern", None))
    settings = {"no_rope_layers": pattern and list(map(int, pattern))}
    return Layout("smollm3", settings, [rotary_pairs_to_halves()])


def seed_oss(get: Metadata) -> Layout:
    biases = {"attention_out_bias": get.has("attn_output.bias"), "mlp_bias": get.has("ffn_up.bias")}
    return Layout("seed_oss", biases)


ARCHITECTURES = {"llama": llama, "smollm3": smollm3, "seed_oss": seed_oss}
MODEL_TYPES = ("llama", "mistral", "mixtral", "smollm3", "seed_oss", "internlm3", "iquestcoder")
