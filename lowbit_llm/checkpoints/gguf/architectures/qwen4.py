"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.5 with hyper-connections, an indexer and hashed n-grams."""

import math
from functools import partial

import torch

from ....nn.mapped_table import TABLE_NAME, Shard, Table, TableSource
from ...leftovers import UnsupportedError
from ..blocks import data_of
from ..delta_net import take_delta_net
from ..layout import Block, Layout, Settings, Step
from ..metadata import Metadata
from ..settings import prediction_layers
from ..steps import change, join, split
from ..tokenizer import special_token_ids
from .qwen import SHARED_EXPERT_NAMES, SHARED_GATE_AS_ROW, delta_nets, with_gated_shared_expert

_TABLE, _TABLE_SCALE = "per_layer_token_embd.weight", "per_layer_token_embd.scale"
_MOST_NGRAM_HEADS = 64  # transformers searches a prime for each


def _connection(prefix: str, module: str) -> dict[str, str]:
    parts = {
        "norm": "hc_norm",
        "down": "input_mix_weight_down",
        "up": "input_mix_weight_up",
        "inject": "block_inject_weight",
    }
    return {f"{prefix}_{old}": f"{module}.{new}" for old, new in parts.items()}


_NAMES = {
    **SHARED_EXPERT_NAMES,
    **_connection("hc_attn", "attn_hyper_connection"),
    **_connection("hc_ffn", "mlp_hyper_connection"),
    **_connection("nextn.hc_head", "hyper_connection_mixer"),
    "indexer.qk_proj": "self_attn.indexer.index_qk_proj",
    **{f"indexer.{x}_norm": f"self_attn.indexer.{x}_layernorm" for x in "qk"},
    **{f"ple_{x}": f"ple.{x}_proj" for x in ("key", "value")},
    **{f"ple_{x}": f"ple.{x}" for x in ("norm_key", "norm_query", "norm_conv", "conv1d")},
}


def _ngrams(get: Metadata) -> Settings:
    if not (layers := get.by_layer("ple.layers", [])):
        return {}
    if len(layers) > 1:
        raise UnsupportedError("it has n-gram embeddings on several layers")
    if _TABLE not in get.file.tensors:
        raise UnsupportedError(f"it was converted without its n-gram table, {_TABLE}")
    rows, heads = len(get.file.tensors[_TABLE].data), get("ple.heads_per_ngram")
    offsets, sizes = get.by_layer("ple.head_offsets"), get.by_layer("ple.head_vocab_sizes")
    if not 0 < (get("ple.ngram_size") - 1) * heads == len(sizes) <= _MOST_NGRAM_HEADS or not all(
        0 <= offset < offset + size <= rows for offset, size in zip(offsets, sizes, strict=True)
    ):
        raise ValueError("its n-gram heads do not fit their table")
    get.ignore("ple.layer_multipliers", "ple.image_token_id")
    # N-grams start anew after the first of the config's ends of text.
    ends = get("ple.eos_token_id"), *(special_token_ids(get.file)["eos_token_id"] or ())
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": len(sizes) * get("embedding_length_per_layer_input"),
        "ple_conv_kernel_size": get("ple.conv_kernel"),
        "ngram_size": get("ple.ngram_size"),
        "heads_per_ngram": heads,
        "ngram_vocab_size_base": sizes[0],
        "make_ngram_vocab_size_divisible_by": rows,
        "eos_token_id": list(dict.fromkeys(ends)),
    }


def _map_ngram_table(block: Block) -> None:
    if block.index not in block.metadata.by_layer("ple.layers", []):
        return
    get, tensors = block.metadata, block.metadata.file.tensors
    data, kind = data_of(tensors[_TABLE]), tensors[_TABLE].tensor_type.name
    scale = data_of(tensors[_TABLE_SCALE]).view(1, 1) if _TABLE_SCALE in tensors else None
    table = Table([Shard(data, scale)], None if data.is_floating_point() else kind)
    block.found[f"{TABLE_NAME}.weight"] = TableSource.of(table)
    for key, name in (
        ("layer_multipliers", "layer_multipliers"),
        ("head_offsets", "ngram_heads_offsets"),
        ("head_vocab_sizes", "ngram_heads_vocab_sizes"),
    ):
        numbers = torch.tensor(get.by_layer(f"ple.{key}"), dtype=torch.int64)
        block.found[f"ple.ple_embedding.{name}"] = numbers


def qwen4(get: Metadata) -> Layout:
    streams, rank = get("hyper_connection.count"), get("hyper_connection.low_rank")
    budget = get("attention.indexer.top_k")
    # With a recent transformers the converter writes a zero for every layer but the predicting one.
    blocks = range(get.layers + prediction_layers(get))
    ratios = {get.of_layer("attention.compress_ratios", index, 0) for index in blocks} - {0}
    if len(ratios) > 1:
        raise UnsupportedError("its qwen4exp.attention.compress_ratios differs between layers")
    settings = {
        **delta_nets(get),
        **with_gated_shared_expert(get),
        **_ngrams(get),
        "output_gate_type": "sigmoid",  # no key says so, and llama.cpp knows no other
        "hc_count": streams,
        "hc_lowrank": rank,
        "indexer_n_heads": get("attention.indexer.head_count"),
        "indexer_kv_heads": 1,
        "indexer_head_dim": get("attention.indexer.key_length"),
        "indexer_budget": budget,
        "indexer_compress_ratio": ratios.pop() if ratios else math.gcd(budget, 4),
    }
    steps: list[Step] = [
        partial(take_delta_net, is_tiled=True),
        SHARED_GATE_AS_ROW,
        split("hc_attn_down_inject", hc_attn_down=rank, hc_attn_inject=streams),
        split("hc_ffn_down_inject", hc_ffn_down=rank, hc_ffn_inject=streams),
        join("indexer.qk_proj", "indexer.q_proj", "indexer.k_proj"),
        change(lambda taps: taps[:, None], "ple_conv1d"),
        _map_ngram_table,
    ]
    return Layout(
        "qwen4_exp_text",
        settings,
        steps,
        _NAMES,
        top_names=_connection("output_hc", "model.hyper_connection_mixer"),
        offset_norms=r"(?!linear_attn\.).*norm(_\w+)?\.weight",
        unused=f"{_TABLE}|{_TABLE_SCALE}" if "ple_layer_ids" in settings else "",
    )


ARCHITECTURES = {"qwen4exp": qwen4}
MODEL_TYPES = ("qwen4_text", "qwen4_moe_text", "qwen4_exp_text")
