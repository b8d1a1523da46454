"""OLMo 1 to 3, and OLMoE."""

from ..layout import OMITTED, Layout
from ..metadata import Metadata
from ..settings import experts, rope_by_layer_type, windows
from ..steps import rotary_pairs_to_halves


def olmo(get: Metadata) -> Layout:
    settings = {"rms_norm_eps": OMITTED, "clip_qkv": get("attention.clamp_kqv", 0) or None}
    return Layout("olmo", settings, [rotary_pairs_to_halves("attn_q.weight", "attn_k.weight")])


def olmo2(get: Metadata) -> Layout:
    names = {"post_ffw_norm": "post_feedforward_layernorm"}
    if not get("attention.sliding_window", 0):
        return Layout("olmo2", names=names)
    settings = windows(get, 4) | {"rope_parameters": rope_by_layer_type(get)}
    return Layout("olmo3", settings, names=names)


def olmoe(get: Metadata) -> Layout:
    settings = {"norm_topk_prob": bool(get("expert_weights_norm", False))}
    return Layout("olmoe", experts(get, "num_experts") | settings)


ARCHITECTURES = {"olmo": olmo, "olmo2": olmo2, "olmoe": olmoe}
MODEL_TYPES = ("olmo", "olmo2", "olmo3", "olmoe")
