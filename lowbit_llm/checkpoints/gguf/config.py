"""A transformers config from GGUF metadata."""

from collections.abc import Callable
from typing import Any

from transformers import AutoConfig

from ..leftovers import UnsupportedError
from .architectures import architectures
from .container import GGUFFile
from .layout import OMITTED
from .metadata import Metadata
from .rope import read_rope

# Each is read unless the architecture gives its own.
_COMMON: dict[str, Callable[[Metadata], Any]] = {
    "vocab_size": lambda get: len(get.file.tensors["token_embd.weight"].data),
    "hidden_size": lambda get: get("embedding_length"),
    "intermediate_size": lambda get: get("feed_forward_length"),
    "num_hidden_layers": lambda get: get.layers,
    "num_attention_heads": lambda get: get("attention.head_count"),
    "num_key_value_heads": lambda get: (
        get("attention.head_count_kv", 0) or get("attention.head_count")
    ),
    "head_dim": lambda get: get.head_size,
    "max_position_embeddings": lambda get: get("context_length"),
    "rms_norm_eps": lambda get: get("attention.layer_norm_rms_epsilon"),
    "rope_parameters": read_rope,
    "attention_bias": lambda get: get.has("attn_q.bias") or get.has("attn_qkv.bias"),
    "tie_word_embeddings": lambda get: "output.weight" not in get.file.tensors,
}


def read_config(file: GGUFFile, token_ids: dict[str, Any]) -> Any:
    """`token_ids` are the config's fields for special tokens."""
    get, known = Metadata(file), architectures()
    if (kind := file.metadata.get("general.type", "model")) != "model":
        raise ValueError(
            f"{file.path} holds no language model: its general.type is {kind!r:.40}. "
            "Pass the model's own GGUF file."
        )
    if not isinstance(get.architecture, str) or get.architecture not in known:
        raise ValueError(
            f"{file.path} has the GGUF architecture {get.architecture!r:.60}. lowbit_llm reads "
            f"{', '.join(sorted(known))}. Load the original checkpoint instead."
        )
    try:
        if get("nextn_predict_layers", 0) and not any(n.startswith("blk.0.") for n in file.tensors):
            raise UnsupportedError("it holds a model's multi-token-prediction layer alone")
        if not 0 < get.layers <= len(file.tensors) or not get.has("token_embd.weight"):
            raise ValueError(f"it lacks the embedding, or the tensors of its {get.layers} layers")
        layout = known[get.architecture](get)
        common = {name: read(get) for name, read in _COMMON.items() if name not in layout.settings}
        settings = common | token_ids | layout.settings
        experts = get("expert_count", 0)
        if experts and not 0 < get("expert_used_count") <= experts:
            raise ValueError(f"it uses {get('expert_used_count')} of {experts} experts")
        config = AutoConfig.for_model(
            layout.model_type,
            **{name: value for name, value in settings.items() if value is not OMITTED},
        )
        get.refuse_leftovers()
        return (
            AutoConfig.for_model(**layout.wrapper, text_config=config) if layout.wrapper else config
        )
    except Exception as error:  # configs check their fields, each with its own kind of error
        raise file.error(error) from None
