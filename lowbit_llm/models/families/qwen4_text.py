"""Qwen4: Qwen3.5 with several residual streams, sparse attention, and n-gram embeddings."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...kernels.structs import Activation
from ...ops import definitions as ops
from ...ops.operands import Slice
from ..blocks.attention import attention
from ..blocks.indexers import pooling_indexer
from ..blocks.mlp import mlp_or_moe
from ..blocks.ngrams import ngram_embeddings
from ..blocks.recurrent import delta_net
from ..builder import Builder, Pending
from ..family import Family


def _read_streams(b: Builder, module: Any) -> tuple[Pending, Slice]:
    """A hyper-connection: the streams' gated mean, and how much of the result each is to get."""
    count, size, down = module.hc_count, module.hidden_size, module.input_mix_weight_down
    b.hidden = replace(b.hidden, size=count * size)
    b.add_bits(2, down, module.input_mix_weight_up)
    normed, inject = b.rows(b.norm(b.hidden, module.hc_norm)), module.block_inject_weight
    rows = b.project_with_gates(normed, [down], [inject] if inject else [])
    narrow, shares = rows.split(down.out_features, count if inject else 0)
    narrow = b.rows(b.combine(None, narrow, activation=Activation.SILU, gate_scale=1 / count))
    gates = b.rows(b.project(narrow, module.input_mix_weight_up)).heads(size)
    mean = partial(
        ops.Combine, normed.heads(size), gates, activation=Activation.SIGMOID, scale=1 / count
    )
    return b.pending(size, mean), shares


def _write_streams(b: Builder, update: Pending, shares: Slice) -> None:
    gating = {"activation": Activation.SIGMOID, "gate_scale": 1 / shares.size, "scale": 2.0}
    b.residual(b.combine(update, shares.heads(1), **gating))


def layer(b: Builder, m: Any) -> None:
    b.hidden = replace(b.hidden, size=b.config.hc_count * b.config.hidden_size)
    if ngrams := m.first("ple"):
        b.residual(ngram_embeddings(b, ngrams))
    mean, shares = _read_streams(b, m.attn_hyper_connection)
    x = b.rows(mean)
    if hasattr(m, "linear_attn"):
        update = delta_net(b, x, m.linear_attn)
    else:
        share = b.config.rope_parameters.get("partial_rotary_factor", 1.0)
        chosen = pooling_indexer(b, x, m.self_attn.indexer, int(m.self_attn.head_dim * share))
        update = attention(b, x, m.self_attn, gate_in_queries=True, chosen=chosen)
    _write_streams(b, update, shares)
    mean, shares = _read_streams(b, m.mlp_hyper_connection)
    _write_streams(b, mlp_or_moe(b, mean, m.mlp), shares)


FAMILY = Family(
    "Qwen4",
    layer,
    final="hyper_connection_mixer",
    ending=lambda b, module: _read_streams(b, module)[0],
    norm_weight_offset=1.0,
    start=lambda decoder, embeddings: torch.cat([embeddings] * decoder.config.hc_count, dim=-1),
)
