"""Gemma 4, of every size, and its assistant."""

from ...leftovers import UnsupportedError
from ..layout import OMITTED, Block, Layout, Settings
from ..metadata import Metadata
from ..settings import experts, windows
from ..steps import split
from .gemma import NAMES

_NAMES = NAMES | {
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{x}_exps.weight": f"experts.{x}_proj" for x in ("gate_up", "down")},
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm_{n}": f"post_feedforward_layernorm_{n}" for n in (1, 2)},
}
_TOP_NAMES = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    **{f"nextn.{x}_projection": f"{x}_projection" for x in ("pre", "post")},
}


def _rope(get: Metadata) -> Settings:
    """Global layers turn their first frequencies only. The file divides the others by 1e30."""
    table = get.file.tensors.get("rope_freqs.weight")
    divisors = [1.0] if table is None else table.data[:1024].tolist()
    turned = divisors.count(1.0)
    if not all(divisor > 1e20 for divisor in divisors[turned:]):
        raise UnsupportedError("its rope_freqs scale the frequencies of Gemma 4")
    return {
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": turned / len(divisors),
            "rope_theta": get("rope.freq_base", 1e6),
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": get("rope.freq_base_swa", 1e4)},
    }


def _attention(get: Metadata) -> Settings:
    settings, local_size = windows(get, 6), get("attention.key_length_swa")
    get.require("attention.value_length_swa", local_size)
    get.require("rope.dimension_count_swa", local_size)
    heads = get.each_layer("attention.head_count_kv")
    heads_by_kind = dict(zip(settings["layer_types"], heads, strict=True))
    has_values = any(
        f"blk.{index}.attn_{x}.weight" in get.file.tensors
        for index, kind in enumerate(settings["layer_types"])
        for x in ("v", "qkv")
        if kind == "full_attention"
    )
    return settings | {
        "head_dim": local_size,
        "global_head_dim": get.head_size,
        "num_key_value_heads": heads_by_kind.get("sliding_attention", heads[0]),
        "num_global_key_value_heads": heads_by_kind.get("full_attention"),
        "attention_k_eq_v": not has_values,
        "num_kv_shared_layers": get("attention.shared_kv_layers", 0),
        "rope_parameters": _rope(get),
    }


def _take_attention(block: Block) -> None:
    """Heads differ in size between layers. A layer that shares keys and values may have its own
    projections for them all the same."""
    get, index = block.metadata, block.index or 0
    keys = get.of_layer("attention.head_count_kv", index) * len(block["attn_q_norm.weight"])
    queries = get("attention.head_count") * len(block["attn_q_norm.weight"])
    split("attn_qkv", attn_q=queries, attn_k=keys, attn_v=keys)(block)
    if index >= get.layers - block.config.get_text_config().num_kv_shared_layers:
        for name in ("attn_k", "attn_v", "attn_k_norm"):
            block.pop(f"{name}.weight", None)


def _text_settings(get: Metadata) -> Settings:
    widths = get.each_layer("feed_forward_length")
    table = get.file.tensors.get("per_layer_token_embd.weight")
    settings = _attention(get) | {
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] == 2 * widths[0],
        "hidden_size_per_layer_input": get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": 0 if table is None else len(table.data),
        "final_logit_softcapping": get("final_logit_softcapping", 0) or None,
    }
    if get.has("ffn_gate_inp.weight"):
        settings |= experts(get, "num_experts") | {
            "enable_moe_block": True,
            "num_experts_per_tok": OMITTED,
            "top_k_experts": get("expert_used_count"),
            "moe_intermediate_size": get("expert_feed_forward_length"),
        }
    return settings


def gemma4(get: Metadata) -> Layout:
    """The 12B's own class, gemma4_unified_text, computes the same."""
    return Layout(
        "gemma4_text", _text_settings(get), [_take_attention], _NAMES, top_names=_TOP_NAMES
    )


def assistant(get: Metadata) -> Layout:
    """The converter leaves out the centroids, so the head scores every token."""
    settings = _text_settings(get) | {"num_kv_shared_layers": get.layers}
    wrapper = {
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": get("embedding_length_out"),
        "tie_word_embeddings": "output.weight" not in get.file.tensors,
    }
    return Layout(
        "gemma4_text",
        settings,
        names=_NAMES,
        top_names=_TOP_NAMES,
        unused=r"masked_embd_.*",
        wrapper=wrapper,
    )


ARCHITECTURES = {"gemma4": gemma4, "gemma4-assistant": assistant}
MODEL_TYPES = ("gemma4_text", "gemma4_unified_text")
