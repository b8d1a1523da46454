"""Models with DeepSeek's latent attention."""

import torch

from ....nn.sources import ComputedSource, Source
from ..layout import OMITTED, Block, Layout, Settings
from ..metadata import Metadata
from ..rope import read_rope
from ..settings import SIGMOID, SOFTMAX, grouped_experts, mlp_layer_types

LATENT_NAMES = {
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q_a", "q_b", "kv_b")},
    **{f"attn_{x}_a_norm": f"self_attn.{x}_a_layernorm" for x in ("q", "kv")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
}


def _join_up_projection(block: Block) -> None:
    """The file has kv_b_proj split by head, with the keys' half transposed."""
    if "attn_k_b.weight" not in block:
        return
    keys, values = block.pop("attn_k_b.weight"), block.pop("attn_v_b.weight")

    if "attn_kv_b.weight" in block:  # some files have it both ways
        return

    def join() -> torch.Tensor:
        return torch.cat(
            [part.float() for k, v in zip(keys, values, strict=True) for part in (k.T, v)]
        )

    # Among rounded weights it is rounded too, even from float, so that its layer can be fused.
    if not any(isinstance(each, Source) for each in (keys[0], values[0], *block.values())):
        block["attn_kv_b.weight"] = join()
    else:
        shape = len(keys) * (keys[0].shape[1] + len(values[0])), values[0].shape[1]
        block["attn_kv_b.weight"] = ComputedSource.of(shape, join, "transposed blocks", "sym_int8")


def _latent_attention(get: Metadata) -> Settings:
    rotary, rope = get("rope.dimension_count"), read_rope(get)
    log_multiplier = get("rope.scaling.yarn_log_multiplier", 0)
    if log_multiplier and rope["rope_type"] == "yarn":
        get.require("rope.scaling.attn_factor", 1)
        rope["mscale"] = rope["mscale_all_dim"] = round(10 * log_multiplier, 5)
    get.ignore("attention.head_count_kv")  # of the latent cache
    return {
        "rope_parameters": rope,
        "num_key_value_heads": get("attention.head_count"),
        "q_lora_rank": get("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": get("attention.kv_lora_rank"),
        "head_dim": OMITTED,
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": get("attention.key_length_mla", get("attention.key_length")) - rotary,
        "v_head_dim": get("attention.value_length_mla", get("attention.value_length")),
    }


def _layout(model_type: str, get: Metadata, settings: Settings, unused: str = "") -> Layout:
    settings = _latent_attention(get) | settings
    return Layout(model_type, settings, [_join_up_projection], LATENT_NAMES, unused=unused)


def mistral4(get: Metadata) -> Layout:
    # The converter forgets the temperature of Mistral Small 4, which has this architecture's name.
    temperature = get("attention.temperature_scale", 0.1 if get.architecture == "mistral4" else 0.0)
    layout = _layout("mistral4", get, grouped_experts(get, SOFTMAX))
    rope = layout.settings["rope_parameters"]
    length = rope.get("original_max_position_embeddings", get("context_length"))
    get.require("attention.temperature_length", length)
    rope |= {"llama_4_scaling_beta": temperature, "original_max_position_embeddings": length}
    return layout


def deepseek2(get: Metadata) -> Layout:
    if not get("expert_count", 0):  # as Youtu
        get.ignore("leading_dense_block_count")
        return _layout("deepseek_v3", get, {"first_k_dense_replace": get.layers})
    # If all layers are dense, no tensor shows how experts would be routed.
    if get.has("exp_probs_b.bias") or get("expert_gating_func", SOFTMAX) == SIGMOID:
        settings = grouped_experts(get, SIGMOID)
        if get.file.metadata.get("tokenizer.ggml.pre") == "glm4":
            return _layout(
                "glm4_moe_lite", get, settings | {"mlp_layer_types": mlp_layer_types(get)}
            )
        return _layout("deepseek_v3", get, settings)
    if get("expert_weights_norm", False):  # as Mistral Large 3. DeepSeek-V2's class cannot.
        return mistral4(get)
    settings = grouped_experts(get, SOFTMAX)
    method = "group_limited_greedy" if settings["n_group"] > 1 else "greedy"
    return _layout("deepseek_v2", get, settings | {"topk_method": method})


def _with_indexer(get: Metadata) -> Settings:
    return {
        **grouped_experts(get, SIGMOID),
        "mlp_layer_types": mlp_layer_types(get),
        "index_n_heads": get("attention.indexer.head_count"),
        "index_head_dim": get("attention.indexer.key_length"),
        "index_topk": get("attention.indexer.top_k"),
    }


def glm_dsa(get: Metadata) -> Layout:
    # Early files of GLM-5.2, which alone has this long a context, do not say which layers share.
    shares = get("context_length") >= 2**20
    usual = [not shares or index < 2 or index % 4 == 2 for index in range(get.layers)]
    has_own = get.each_layer("attention.indexer.types", usual)
    settings = _with_indexer(get) | {"indexer_types": ["full" if n else "shared" for n in has_own]}
    sharing = "|".join(str(index) for index, own in enumerate(has_own) if not own)
    return _layout("glm_moe_dsa", get, settings, unused=rf"blk\.({sharing})\.indexer\..*")


ARCHITECTURES = {
    "deepseek2": deepseek2,
    "deepseek32": lambda get: _layout("deepseek_v32", get, _with_indexer(get)),
    "glm-dsa": glm_dsa,
    "mistral4": mistral4,
}
MODEL_TYPES = (
    "deepseek_v2",
    "deepseek_v3",
    "deepseek_v32",
    "glm4_moe_lite",
    "glm_moe_dsa",
    "mistral4",
    "youtu",
)
