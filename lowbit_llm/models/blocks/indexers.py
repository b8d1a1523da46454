"""The indexers of sparse attention, which choose the keys that each query sees."""

from typing import Any

import torch

from ...kernels.structs import Pairing
from ...ops import definitions as ops
from ...ops.operands import Slice
from ...state.layout import KV, ConvHistory
from ..builder import Builder
from .attention import Chosen, angles


def _choose(
    b: Builder, queries: Slice, key: Slice, weights: Slice | None, chosen: Chosen
) -> Chosen:
    assert chosen.runs is not None
    b.common.is_indivisible = True
    store = b.layout.add_kv(b.index, KV(1, key.size, 0, index_run=chosen.run))
    b.ops.append(ops.ChooseKeys(queries, key, weights, store, chosen.runs))
    return chosen


def token_indexer(
    b: Builder, x: Slice, query_latent: Slice, module: Any, pairing: Pairing
) -> Chosen:
    """DeepSeek-V3.2's and GLM-5's. A layer without a module keeps the last one's choice."""
    chosen = Chosen(b.side("chosen", b.config.index_topk))
    if module is None:
        return chosen
    size, turning = module.head_dim, angles(b, module.qk_rope_head_dim)
    b.add_bits(3, module.wk, module.wq_b)
    rows = b.project_with_gates(x, [module.wk], [module.weights_proj])
    key, weights = rows.split(size, module.n_heads)
    queries = b.rows(b.project(query_latent, module.wq_b)).heads(size)
    b.ops.append(ops.Rotate(queries, None, turning, pairing))
    b.ops.append(ops.Rotate(key, b.norm_of(module.k_norm), turning, pairing))
    return _choose(b, queries, key, weights, chosen)


def pooling_indexer(b: Builder, x: Slice, module: Any, rotary_size: int) -> Chosen:
    """Qwen4's. A run's key is the mean of its tokens' keys, turned as its first token is."""
    size, run, turning = module.index_head_dim, module.compress_ratio, angles(b, rotary_size)
    rows = b.project_with_gates(x, [], [module.index_qk_proj])  # GGUF files have it in float
    queries, key = rows.split(module.index_n_heads * size, size)
    queries = queries.heads(size)
    b.ops.append(ops.Rotate(queries, b.norm_of(module.q_layernorm), turning, Pairing.HALVES))

    # One convolution gives both the mean and the delayed angles, and remembers an unfinished run.
    taps = torch.zeros(size + rotary_size, 1, run, dtype=torch.float32, device="cpu")
    taps[:size], taps[size:, :, 0] = 1 / run, 1
    history = b.layout.add_recurrent(b.index, ConvHistory(len(taps), run))
    pooled = b.new_rows(len(taps))
    b.ops.append(ops.Conv((key, turning), taps, history, pooled))
    mean, first_turning = pooled.split(size, rotary_size)
    b.ops.append(ops.Rotate(mean, b.norm_of(module.k_layernorm), first_turning, Pairing.HALVES))
    return _choose(b, queries, mean, None, Chosen(b.new_rows(module.token_budget // run), run))
