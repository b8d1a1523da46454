"""A transformers config from GGUF metadata. Each architecture states what it adds to Llama's."""

import math
from collections.abc import Callable
from typing import Any

from transformers import AutoConfig

from .container import GGUFFile

Settings = dict[str, Any]
_REQUIRED = object()


class _Metadata:
    def __init__(self, file: GGUFFile) -> None:
        self.file, self.architecture = file, file.metadata.get("general.architecture")

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self.file.metadata.get(f"{self.architecture}.{key}", default)
        if value is _REQUIRED:
            raise ValueError(f"it has no {self.architecture}.{key}")
        if isinstance(value, int | float) and not 0 <= value < 2**31:
            raise ValueError(f"its {self.architecture}.{key} is {value}")
        return value

    def has(self, tensor: str) -> bool:
        return any(name.endswith(tensor) for name in self.file.tensors)

    def floats(self, tensor: str) -> list[float]:
        return [float(value) for value in self.file.tensors[tensor].data[:1024]]

    @property
    def layers(self) -> int:
        return int(self("block_count") - self("nextn_predict_layers", 0))

    @property
    def head_size(self) -> int:
        return int(
            self("attention.key_length", None)
            or self("embedding_length") // self("attention.head_count")
        )


def _rope(get: _Metadata, theta: float = 10000.0) -> Settings:
    rope: Settings = {
        "rope_type": get("rope.scaling.type", "none"),
        "rope_theta": get("rope.freq_base", theta),
    }
    original = get("rope.scaling.original_context_length", get("context_length"))
    if get.has("rope_freqs.weight"):
        # LongRoPE with one table is transformers' way to say: divide each frequency by its factor.
        factors = get.floats("rope_freqs.weight")
        rope |= {"rope_type": "longrope", "short_factor": factors, "long_factor": factors}
        rope |= {
            "factor": 1.0,
            "attention_factor": 1.0,
            "original_max_position_embeddings": get("context_length"),
        }
    elif get.has("rope_factors_long.weight"):
        rope |= {
            f"{kind}_factor": get.floats(f"rope_factors_{kind}.weight")
            for kind in ("short", "long")
        }
        rope |= {"rope_type": "longrope", "original_max_position_embeddings": original}
        rope["factor"] = get("context_length") / original
    elif rope["rope_type"] == "none":
        rope["rope_type"] = "default"
    elif rope["rope_type"] == "linear":
        rope["factor"] = get("rope.scaling.factor")
    elif rope["rope_type"] == "yarn":
        rope |= {"factor": get("rope.scaling.factor"), "original_max_position_embeddings": original}
        for ours, theirs in (
            ("beta_fast",) * 2,
            ("beta_slow",) * 2,
            ("truncate",) * 2,
            ("attention_factor", "attn_factor"),
        ):
            if (value := get(f"rope.scaling.yarn_{theirs}", None)) is not None:
                rope[ours] = value
        if log_multiplier := get("rope.scaling.yarn_log_multiplier", None):
            rope["mscale"] = rope["mscale_all_dim"] = round(10 * log_multiplier, 5)
    else:
        raise ValueError(f"its rotary scaling, {rope['rope_type']!r}, is unknown")
    if not rope["rope_theta"] or not all(map(math.isfinite, rope.get("long_factor", ()))):
        raise ValueError("its rotary frequencies are not finite")
    return rope


def _partial_rope(get: _Metadata) -> Settings:
    return {
        "rope_parameters": _rope(get)
        | {"partial_rotary_factor": get("rope.dimension_count") / get.head_size}
    }


def _llama(get: _Metadata) -> Settings:
    if get("expert_count", 0):
        experts = {
            "num_local_experts": get("expert_count"),
            "num_experts_per_tok": get("expert_used_count"),
        }
        return {"model_type": "mixtral", **experts}
    return {"model_type": "llama", "mlp_bias": get.has("ffn_up.bias")}


def _smollm3(get: _Metadata) -> Settings:
    pattern = get("attention.rope_pattern", None) or get("rope.pattern", None)
    return {"model_type": "smollm3", "no_rope_layers": pattern and list(map(int, pattern))}


def _qwen3_moe(get: _Metadata) -> Settings:
    return {
        "model_type": "qwen3_moe",
        "num_experts": get("expert_count"),
        "num_experts_per_tok": get("expert_used_count"),
        "moe_intermediate_size": get("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _gemma(get: _Metadata, layers_of_27b: int) -> Settings:
    # No key holds the attention scale. llama.cpp knows the one exception by its depth too.
    wide = get("embedding_length") // get("attention.head_count")
    return {
        "query_pre_attn_scalar": wide if get.layers == layers_of_27b else get.head_size,
        "sliding_window": get("attention.sliding_window", get("context_length")),
        "final_logit_softcapping": get("final_logit_softcapping", None),
    }


def _gemma2(get: _Metadata) -> Settings:
    return {
        "model_type": "gemma2",
        "attn_logit_softcapping": get("attn_logit_softcapping"),
        **_gemma(get, 46),
    }


def _gemma3(get: _Metadata) -> Settings:
    local = {"rope_type": "default", "rope_theta": get("rope.freq_base_swa", 10000.0)}
    rope = {"full_attention": _rope(get, 1e6), "sliding_attention": local}
    return {"model_type": "gemma3_text", "rope_parameters": rope, **_gemma(get, 62)}


def _phi3(get: _Metadata) -> Settings:
    return {
        "model_type": "phi3",
        "sliding_window": get("attention.sliding_window", 0) or None,
        "original_max_position_embeddings": get(
            "rope.scaling.original_context_length", get("context_length")
        ),
        **_partial_rope(get),
    }


def _gpt_oss(get: _Metadata) -> Settings:
    rope = _rope(get)
    return {
        "model_type": "gpt_oss",
        "num_local_experts": get("expert_count"),
        "num_experts_per_tok": get("expert_used_count"),
        "sliding_window": get("attention.sliding_window"),
        "rope_parameters": {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope,
    }


def _routed_and_shared(get: _Metadata) -> Settings:
    if not get.has("exp_probs_b.bias"):
        raise ValueError(
            "its experts are routed as DeepSeek-V2's, and only DeepSeek-V3's way is known"
        )
    return {
        "n_routed_experts": get("expert_count"),
        "n_shared_experts": get("expert_shared_count"),
        "num_experts_per_tok": get("expert_used_count"),
        "moe_intermediate_size": get("expert_feed_forward_length"),
        "first_k_dense_replace": get("leading_dense_block_count", 0),
        "routed_scaling_factor": get("expert_weights_scale", 1.0),
        "norm_topk_prob": get("expert_weights_norm", False),
        "n_group": get("expert_group_count", 1),
        "topk_group": get("expert_group_used_count", 1),
    }


def _glm4_moe(get: _Metadata) -> Settings:
    norms = get.has("attn_q_norm.weight")
    return {
        "model_type": "glm4_moe",
        "use_qk_norm": norms,
        **_routed_and_shared(get),
        **_partial_rope(get),
    }


def _deepseek(get: _Metadata) -> Settings:
    rotary = get("rope.dimension_count")
    return {
        "model_type": "deepseek_v3",
        "num_key_value_heads": get("attention.head_count"),
        "q_lora_rank": get("attention.q_lora_rank", None),
        "kv_lora_rank": get("attention.kv_lora_rank"),
        "head_dim": rotary,
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": get("attention.key_length_mla", get("attention.key_length")) - rotary,
        "v_head_dim": get("attention.value_length_mla", get("attention.value_length")),
        **_routed_and_shared(get),
    }


def _glm_dsa(get: _Metadata) -> Settings:
    kinds = get("attention.indexer.types", None)
    return _deepseek(get) | {
        "model_type": "glm_moe_dsa",
        "index_n_heads": get("attention.indexer.head_count"),
        "index_head_dim": get("attention.indexer.key_length"),
        "index_topk": get("attention.indexer.top_k"),
        "indexer_types": kinds and ["full" if own else "shared" for own in kinds[: get.layers]],
    }


_ARCHITECTURES: dict[str, Callable[[_Metadata], Settings]] = {
    "llama": _llama,
    "smollm3": _smollm3,
    "qwen2": lambda get: {"model_type": "qwen2"},
    "qwen3": lambda get: {"model_type": "qwen3"},
    "qwen3moe": _qwen3_moe,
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
    get = _Metadata(file)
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
            "intermediate_size": get("feed_forward_length"),
            "num_hidden_layers": get.layers,
            "num_attention_heads": get("attention.head_count"),
            "num_key_value_heads": get("attention.head_count_kv", get("attention.head_count")),
            "head_dim": get.head_size,
            "max_position_embeddings": get("context_length"),
            "rms_norm_eps": get("attention.layer_norm_rms_epsilon"),
            "rope_parameters": _rope(get),
            "attention_bias": get.has("attn_q.bias") or get.has("attn_qkv.bias"),
            "tie_word_embeddings": "output.weight" not in file.tensors,
            **token_ids,
            **_ARCHITECTURES[get.architecture](get),
        }
        experts = get("expert_count", 0)
        if experts and not 0 < get("expert_used_count") <= experts:
            raise ValueError(f"it uses {get('expert_used_count')} of {experts} experts")
        return AutoConfig.for_model(**settings)
    except Exception as error:  # configs check their fields, each with its own kind of error
        raise file.damaged(error) from None
