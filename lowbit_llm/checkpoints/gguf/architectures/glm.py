"""ChatGLM, GLM-4 and GLM-4.5. GLM-4.7-Flash and GLM-5 are written as DeepSeek's models are."""

from dataclasses import replace

from ..layout import Layout
from ..metadata import Metadata
from ..settings import SIGMOID, grouped_experts, partial_rope
from ..steps import join, rotary_halves_to_pairs

_MERGE_MLP, _MERGED_MLP = join("ffn_up", "ffn_gate", "ffn_up"), {"ffn_up": "mlp.gate_up_proj"}


def chatglm(get: Metadata) -> Layout:
    return Layout("glm", partial_rope(get), [_MERGE_MLP], _MERGED_MLP)


def glm4(get: Metadata) -> Layout:
    steps = [_MERGE_MLP]
    if min(get.by_layer("rope.dimension_sections", [0])[:2]) > 0:  # a vision model's
        steps.append(rotary_halves_to_pairs(rotary=get("rope.dimension_count")))
    names = {
        "post_attention_norm": "post_self_attn_layernorm",
        "post_ffw_norm": "post_mlp_layernorm",
    }
    return Layout("glm4", partial_rope(get), steps, _MERGED_MLP | names)


def glm4_moe(get: Metadata) -> Layout:
    settings = grouped_experts(get, SIGMOID) | partial_rope(get)
    return Layout("glm4_moe", settings | {"use_qk_norm": get.has("attn_q_norm.weight")})


def bailing_moe2(get: Metadata) -> Layout:
    """Ling 2 and Sarvam compute what GLM-4.5 does. Their prediction layer is laid out otherwise."""
    layout = glm4_moe(get)
    return replace(layout, settings=layout.settings | {"num_nextn_predict_layers": 0})


ARCHITECTURES = {"bailingmoe2": bailing_moe2, "chatglm": chatglm, "glm4": glm4, "glm4moe": glm4_moe}
MODEL_TYPES = (
    "chatglm",
    "glm",
    "glm4",
    "glm4_moe",
    "glm4v_text",
    "glm4v_moe_text",
    "solar_open",
    "sarvam_moe",
)
