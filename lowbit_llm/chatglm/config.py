"""The original config.json, read into transformers' GLM config."""

from typing import Any

from transformers import GlmConfig

from .identify import identify

_RENAMED = {
    "padded_vocab_size": "vocab_size",
    "ffn_hidden_size": "intermediate_size",
    "num_layers": "num_hidden_layers",
    "kv_channels": "head_dim",
    "seq_length": "max_position_embeddings",
    "layernorm_epsilon": "rms_norm_eps",
}
_KEPT = (
    "hidden_size",
    "num_attention_heads",
    "attention_dropout",
    "use_cache",
    "torch_dtype",
    "dtype",
)
# Every released checkpoint has these values, and transformers' GLM has no others.
_REQUIRED = {
    "rmsnorm": True,
    "post_layer_norm": True,
    "add_bias_linear": False,
    "apply_residual_connection_post_layernorm": False,
    "pre_seq_len": None,
    "vision_config": None,
    "rope_scaling": None,
    "rotary_percent": 0.5,
    "interleaved_qkv": False,
    "use_alibi": False,
}


def _translate(original: dict[str, Any], generation: int) -> dict[str, Any]:
    for field, value in _REQUIRED.items():
        if original.get(field, value) != value:
            raise ValueError(
                f"This ChatGLM checkpoint has {field}={original[field]!r:.60}, a variant that "
                "lowbit_llm does not run. Use the plain text model."
            )
    fields = {"seq_length": 2048, "layernorm_epsilon": 1e-5, **original}
    ratio = fields.get("rope_ratio", 1)
    rope = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5}
    if generation > 2:
        rope["rope_theta"] = 10000.0 * ratio
    elif ratio != 1:
        rope |= {"rope_type": "linear", "factor": float(ratio)}
    grouped = fields.get("multi_query_attention", False)
    return {
        **{new: fields[old] for old, new in _RENAMED.items() if old in fields},
        **{name: fields[name] for name in _KEPT if name in fields},
        "num_key_value_heads": (
            fields.get("multi_query_group_num", 1) if grouped else fields["num_attention_heads"]
        ),
        "attention_bias": fields.get("add_qkv_bias", False),
        "rope_parameters": rope,
        "eos_token_id": fields.get("eos_token_id", 2 if generation < 4 else None),
        "pad_token_id": fields.get("pad_token_id", 0),
        "chatglm_generation": generation,
        "original_layout": {
            "bits": fields.get("quantization_bit", 0),
            "grouped": grouped,
            "layers": fields.get("num_layers"),
        },
    }


class ChatGLMConfig(GlmConfig):
    """`original_layout` is set until the weights have been read under their native names."""

    model_type = "chatglm"
    attribute_map = _RENAMED

    chatglm_generation: int = 2
    original_layout: dict[str, Any] | None = None

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        if "num_layers" in config_dict or "position_encoding_2d" in config_dict:
            generation = identify(str(kwargs.get("name_or_path", "")), kwargs, config_dict)
            config_dict = _translate(config_dict, generation)
        return super().from_dict(config_dict, **kwargs)
