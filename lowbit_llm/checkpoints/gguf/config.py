"""A transformers config from GGUF metadata. Each architecture states what it adds to Llama's."""

from collections.abc import Callable
from typing import Any

from transformers import AutoConfig

from ..leftovers import UnsupportedError
from ..origin import KEEPS_TOKENIZER
from .container import GGUFFile
from .metadata import Metadata
from .rope import read_rope

Settings = dict[str, Any]
_SOFTMAX, _SIGMOID, _SOFTMAX_OF_CHOSEN = 1, 2, 3  # values of expert_gating_func


def _partial_rope(get: Metadata) -> Settings:
    return {
        "rope_parameters": read_rope(get)
        | {"partial_rotary_factor": get("rope.dimension_count") / get.head_size}
    }


def _llama(get: Metadata) -> Settings:
    if get("expert_count", 0):
        experts = {
            "num_local_experts": get("expert_count"),
            "num_experts_per_tok": get("expert_used_count"),
        }
        get.require("expert_weights_norm", True)
        return {"model_type": "mixtral", **experts}
    return {"model_type": "llama", "mlp_bias": get.has("ffn_up.bias")}


def _smollm3(get: Metadata) -> Settings:
    pattern = get.by_layer("attention.rope_pattern", get.by_layer("rope.pattern", None))
    return {"model_type": "smollm3", "no_rope_layers": pattern and list(map(int, pattern))}


def _qwen3_moe(get: Metadata) -> Settings:
    return {
        "model_type": "qwen3_moe",
        "num_experts": get("expert_count"),
        "num_experts_per_tok": get("expert_used_count"),
        "moe_intermediate_size": get("expert_feed_forward_length"),
        "norm_topk_prob": bool(get("expert_weights_norm", True)),
    }


def _windows(get: Metadata, period: int, default: int = 0) -> Settings:
    """The last of each `period` layers sees everything. Without a window, all do."""
    window = get("attention.sliding_window", default)
    slides = get.by_layer("attention.sliding_window_pattern", period)
    if not isinstance(slides, list):
        slides = [not slides or (index + 1) % slides for index in range(get.layers)]
    return {
        "sliding_window": window or get("context_length"),
        "layer_types": [
            "sliding_attention" if window and each else "full_attention"
            for each in slides[: get.layers]
        ],
    }


def _query_scalar(get: Metadata, layers_of_27b: int) -> int:
    """Converters write no attention scale. llama.cpp knows the one exception by its depth too."""
    wide = get("embedding_length") // get("attention.head_count")
    scalar: int = wide if get.layers == layers_of_27b else get.head_size
    if scale := get("attention.scale", 0):
        scalar = round(scale**-2)
        if abs(scale * scalar**0.5 - 1) > 1e-5:
            get.require("attention.scale", 0)
    return scalar


def _gemma2(get: Metadata) -> Settings:
    return {
        "model_type": "gemma2",
        "query_pre_attn_scalar": _query_scalar(get, 46),
        "attn_logit_softcapping": get("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": get("final_logit_softcapping", 30.0) or None,
        **_windows(get, 2, 4096),
    }


def _gemma3(get: Metadata) -> Settings:
    local = {"rope_type": "default", "rope_theta": get("rope.freq_base_swa", 10000.0)}
    return {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": _query_scalar(get, 62),
        "rope_parameters": {"full_attention": read_rope(get, 1e6), "sliding_attention": local},
        "final_logit_softcapping": get("final_logit_softcapping", 0) or None,
        **_windows(get, 6),
    }


def _phi3(get: Metadata) -> Settings:
    return {
        "model_type": "phi3",
        "sliding_window": get("attention.sliding_window", 0) or None,
        "original_max_position_embeddings": get(
            "rope.scaling.original_context_length", get("context_length")
        ),
        **_partial_rope(get),
    }


def _gpt_oss(get: Metadata) -> Settings:
    rope = read_rope(get)
    get.require("expert_gating_func", 0, _SOFTMAX, _SOFTMAX_OF_CHOSEN)
    return {
        "model_type": "gpt_oss",
        "intermediate_size": get("expert_feed_forward_length", get("feed_forward_length")),
        "num_local_experts": get("expert_count"),
        "num_experts_per_tok": get("expert_used_count"),
        **_windows(get, 2, get("attention.sliding_window")),
        "rope_parameters": {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope,
    }


def _routed_and_shared(get: Metadata) -> Settings:
    if not get.has("exp_probs_b.bias"):
        raise UnsupportedError("its experts are routed as DeepSeek-V2's, without exp_probs_b")
    get.require("expert_gating_func", 0, _SIGMOID)
    return {
        "n_routed_experts": get("expert_count"),
        "n_shared_experts": get("expert_shared_count"),
        "num_experts_per_tok": get("expert_used_count"),
        "moe_intermediate_size": get("expert_feed_forward_length"),
        "first_k_dense_replace": get("leading_dense_block_count", 0),
        "routed_scaling_factor": get("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": get("expert_weights_norm", False),
        "n_group": get("expert_group_count", 0) or 1,
        "topk_group": get("expert_group_used_count", 0) or 1,
    }


def _glm4_moe(get: Metadata) -> Settings:
    norms = get.has("attn_q_norm.weight")
    return {
        "model_type": "glm4_moe",
        "use_qk_norm": norms,
        **_routed_and_shared(get),
        **_partial_rope(get),
    }


def _deepseek(get: Metadata) -> Settings:
    rotary, rope = get("rope.dimension_count"), read_rope(get)
    log_multiplier = get("rope.scaling.yarn_log_multiplier", 0)
    if log_multiplier and rope["rope_type"] == "yarn":
        get.require("rope.scaling.attn_factor", 1)
        rope["mscale"] = rope["mscale_all_dim"] = round(10 * log_multiplier, 5)
    return {
        "rope_parameters": rope,
        "model_type": "deepseek_v3",
        "num_key_value_heads": get("attention.head_count"),
        "q_lora_rank": get("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": get("attention.kv_lora_rank"),
        "head_dim": rotary,
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": get("attention.key_length_mla", get("attention.key_length")) - rotary,
        "v_head_dim": get("attention.value_length_mla", get("attention.value_length")),
        **_routed_and_shared(get),
    }


def _glm_dsa(get: Metadata) -> Settings:
    # Early files of GLM-5.2, which alone has this long a context, do not say which layers share.
    shares = get("context_length") >= 2**20
    usual = [not shares or index < 2 or index % 4 == 2 for index in range(get.layers)]
    kinds = get.by_layer("attention.indexer.types", usual)
    kinds = kinds if isinstance(kinds, list) else [kinds] * get.layers
    return _deepseek(get) | {
        "model_type": "glm_moe_dsa",
        "index_n_heads": get("attention.indexer.head_count"),
        "index_head_dim": get("attention.indexer.key_length"),
        "index_topk": get("attention.indexer.top_k"),
        "indexer_types": ["full" if own else "shared" for own in kinds[: get.layers]],
    }


def _delta_nets(get: Metadata) -> Settings:
    key_heads, heads = get("ssm.group_count"), get("ssm.time_step_rank")
    values = get("ssm.inner_size")
    if not 0 < heads <= values or heads % key_heads or values % heads:
        raise ValueError(f"its {heads} value heads do not fit ssm.group_count or ssm.inner_size")
    period = get("full_attention_interval", 4)
    recurrent = get.by_layer("attention.recurrent_layers", None)
    if recurrent is None:
        recurrent = [(index + 1) % period for index in range(get.layers)]
    recurrent = recurrent if isinstance(recurrent, list) else [recurrent] * get.layers
    return {
        "layer_types": [
            "linear_attention" if each else "full_attention" for each in recurrent[: get.layers]
        ],
        "linear_conv_kernel_dim": get("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": heads,
        "linear_key_head_dim": get("ssm.state_size"),
        "linear_value_head_dim": values // heads,
        "mtp_num_hidden_layers": get("nextn_predict_layers", 0),
        **_partial_rope(get),
    }


def _qwen35(get: Metadata) -> Settings:
    settings = {"model_type": "qwen3_5_text", **_delta_nets(get)}
    if sections := get.by_layer("rope.dimension_sections", None):
        settings["rope_parameters"] |= {"mrope_section": sections[:3], "mrope_interleaved": True}
    return settings


def _gated_shared_expert(get: Metadata) -> Settings:
    width = get("expert_shared_feed_forward_length", 0) or get("feed_forward_length")
    return _qwen3_moe(get) | {
        "intermediate_size": get("feed_forward_length", 0) or width,
        "shared_expert_intermediate_size": width,
    }


def _qwen35_moe(get: Metadata) -> Settings:
    get.require("expert_weights_norm", True)
    own = {"model_type": "qwen3_5_moe_text", KEEPS_TOKENIZER: True}
    return _gated_shared_expert(get) | _qwen35(get) | own


def _qwen3_next(get: Metadata) -> Settings:
    """Qwen3-Next's class has one matrix for attn_qkv and attn_gate, so it cannot hold them in two
    types without rounding again. Qwen3.5's keeps them apart, and computes the same."""
    types = {name: tensor.tensor_type for name, tensor in get.file.tensors.items()}
    is_mixed = any(
        types.get(name.replace("attn_gate", "attn_qkv"), kind) != kind
        for name, kind in types.items()
    )
    if is_mixed and get("expert_weights_norm", True):
        return _qwen35_moe(get)
    return _gated_shared_expert(get) | _delta_nets(get) | {"model_type": "qwen3_next"}


_ARCHITECTURES: dict[str, Callable[[Metadata], Settings]] = {
    "llama": _llama,
    "smollm3": _smollm3,
    "qwen2": lambda get: {"model_type": "qwen2"},
    "qwen3": lambda get: {"model_type": "qwen3"},
    "qwen3moe": _qwen3_moe,
    "qwen3next": _qwen3_next,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "chatglm": lambda get: {"model_type": "glm", **_partial_rope(get)},
    "glm4": lambda get: {"model_type": "glm4", **_partial_rope(get)},
    "glm4moe": _glm4_moe,
    "gpt-oss": _gpt_oss,
    "deepseek2": _deepseek,
    "glm-dsa": _glm_dsa,
}


def read_config(file: GGUFFile, token_ids: dict[str, Any]) -> Any:
    """`token_ids` are the config's fields for special tokens."""
    get = Metadata(file)
    if (kind := file.metadata.get("general.type", "model")) != "model":
        raise ValueError(
            f"{file.path} holds no language model: its general.type is {kind!r:.40}. "
            "Pass the model's own GGUF file."
        )
    if not isinstance(get.architecture, str) or get.architecture not in _ARCHITECTURES:
        raise ValueError(
            f"{file.path} has the GGUF architecture {get.architecture!r:.60}. lowbit_llm reads "
            f"{', '.join(_ARCHITECTURES)}. Load the original checkpoint instead."
        )
    try:
        if not 0 < get.layers <= len(file.tensors) or not get.has("token_embd.weight"):
            raise ValueError(f"it lacks the embedding, or the tensors of its {get.layers} layers")
        settings = {
            "vocab_size": len(file.tensors["token_embd.weight"].data),
            "hidden_size": get("embedding_length"),
            "num_hidden_layers": get.layers,
            "num_attention_heads": get("attention.head_count"),
            "num_key_value_heads": get("attention.head_count_kv", get("attention.head_count")),
            "head_dim": get.head_size,
            "max_position_embeddings": get("context_length"),
            "rms_norm_eps": get("attention.layer_norm_rms_epsilon"),
            "rope_parameters": read_rope(get),
            "attention_bias": get.has("attn_q.bias") or get.has("attn_qkv.bias"),
            "tie_word_embeddings": "output.weight" not in file.tensors,
            **token_ids,
            **_ARCHITECTURES[get.architecture](get),
        }
        if "intermediate_size" not in settings:
            settings["intermediate_size"] = get("feed_forward_length")
        experts = get("expert_count", 0)
        if experts and not 0 < get("expert_used_count") <= experts:
            raise ValueError(f"it uses {get('expert_used_count')} of {experts} experts")
        config = AutoConfig.for_model(**settings)
        get.refuse_leftovers()
        return config
    except Exception as error:  # configs check their fields, each with its own kind of error
        raise file.error(error) from None
