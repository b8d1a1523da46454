"""GPT-NeoX (and Pythia) and Falcon, which keep each head's query, key and value together."""

import torch

from ..layout import OMITTED, Layout, Step
from ..metadata import Metadata
from ..settings import key_value_heads, layer_norms, partial_rope
from ..steps import reorder


def _names(attention: str) -> dict[str, str]:
    return {
        "attn_qkv": f"{attention}.query_key_value",
        "attn_output": f"{attention}.dense",
        "ffn_up": "mlp.dense_h_to_4h",
        "ffn_down": "mlp.dense_4h_to_h",
    }


def _grouped_by_key_head(get: Metadata) -> Step:
    """The file has all queries, then all keys, then all values."""
    heads = key_value_heads(get)
    keys = heads * get.head_size

    def order(count: int) -> torch.Tensor:
        parts = torch.arange(count).split([count - 2 * keys, keys, keys])
        return torch.cat([part.view(heads, -1) for part in parts], 1).flatten()

    return reorder(order, "attn_qkv")


def gpt_neox(get: Metadata) -> Layout:
    settings = layer_norms(get, "layer_norm_eps") | partial_rope(get)
    settings["use_parallel_residual"] = bool(get("use_parallel_residual"))
    top_names = {
        "token_embd": "gpt_neox.embed_in",
        "output_norm": "gpt_neox.final_layer_norm",
        "output": "embed_out",
    }
    steps, names = [_grouped_by_key_head(get)], _names("attention")
    return Layout("gpt_neox", settings, steps, names, top_names=top_names, layers="gpt_neox.layers")


def falcon(get: Metadata) -> Layout:
    get.ignore("feed_forward_length")  # the converter assumes it
    heads, has_two_norms = key_value_heads(get), get.has("attn_norm_2.weight")
    settings = layer_norms(get, "layer_norm_epsilon") | {
        **dict.fromkeys(("head_dim", "intermediate_size", "num_key_value_heads"), OMITTED),
        "num_kv_heads": heads,
        "new_decoder_architecture": has_two_norms or heads > 1,
        "num_ln_in_parallel_attn": 2 if has_two_norms else 1,
        "ffn_hidden_size": get.rows("ffn_up.weight"),
        "bias": get.has("ffn_up.bias"),
    }
    norms = {"attn_norm": "ln_mlp", "attn_norm_2": "ln_attn"} if has_two_norms else {}
    return Layout(
        "falcon",
        settings,
        [_grouped_by_key_head(get)],
        _names("self_attention") | norms,
        top_names={"token_embd": "transformer.word_embeddings", "output_norm": "transformer.ln_f"},
        layers="transformer.h",
    )


ARCHITECTURES = {"gptneox": gpt_neox, "falcon": falcon}
MODEL_TYPES = ("gpt_neox", "falcon")
