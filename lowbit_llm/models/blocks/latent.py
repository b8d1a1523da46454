"""Multi-head latent attention (MLA), which caches one latent for all heads.

Stock layers expand every cached latent into keys and values by `kv_b_proj`. Here its keys' rows
multiply the queries instead, and its values' rows the attended latent. Prefill does the same as
decoding, so that their bits agree.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from ...formats import FORMATS, PackedWeight
from ...kernels import matrix as kernels
from ...kernels.experts import padded_rows
from ...kernels.pages import CPU
from ...kernels.structs import PANEL_ROWS, Pairing
from ...ops import definitions as ops
from ...ops.operands import Attention, Linear, Slice
from ...state.layout import KV
from ..builder import Builder, Pending, Rows
from .attention import Chosen, angles, project_output, scale_by_position

Indexer = Callable[[Slice, Slice], Chosen]  # takes the layer's input and the queries' latent


def _in_int8(heads: torch.Tensor) -> PackedWeight:
    """Of [heads, rows, columns]. Each head's rows start a panel."""
    padding = padded_rows(heads.shape[1]) - heads.shape[1]
    rows = F.pad(heads, (0, 0, 0, padding)).flatten(0, 1)
    rows = rows[: len(rows) - padding].contiguous()
    # This scale puts the groups' float16 scales in the middle of their range.
    input_scale = rows.square().mean(0).sqrt().clamp(min=1e-12) / 8
    format = FORMATS["int8"]
    weight = PackedWeight.allocate(format, len(rows), input_scale)
    kernels.quantize_rows(weight.struct, format.targets[:1], rows, 0)
    return weight


def _split_expansion(expansion: Linear, heads: int, key_size: int) -> list[tuple[Linear, int]]:
    """The keys' rows transposed, and the values' rows, each with its stride between heads."""
    if (weight := expansion.weight) is None:
        return [(expansion, 0)] * 2
    stride, lora = weight.rows // heads, expansion.lora
    is_view = lora is None and key_size % PANEL_ROWS == stride % PANEL_ROWS == 0
    if lora is not None or (parts := weight.derived.get(("absorbed", heads, key_size))) is None:
        floats = kernels.decode_transposed(weight.to(CPU).struct).T
        floats = floats + lora[1].cpu() @ lora[0].cpu() if lora else floats
        keys, values = floats.unflatten(0, (heads, -1)).tensor_split([key_size], dim=1)
        device = weight.data.device
        parts = _in_int8(keys.mT).to(device), None if is_view else _in_int8(values).to(device)
        if lora is None:
            weight.derived["absorbed", heads, key_size] = parts
    values = parts[1] or weight.part(key_size, weight.rows - key_size)
    strides = padded_rows(weight.columns), stride if is_view else padded_rows(stride - key_size)
    return [
        (replace(expansion, rows=part.rows, columns=part.columns, weight=part, lora=None), step)
        for part, step in zip((parts[0], values), strides, strict=True)
    ]


def latent_attention(
    b: Builder,
    x: Rows,
    module: Any,
    pairing: Pairing | None = None,
    indexer: Indexer | None = None,
) -> Pending:
    """Without a `pairing`, the config's `rope_interleave` gives it."""
    count, rank, rotary_size = module.num_heads, module.kv_lora_rank, module.qk_rope_head_dim
    store = b.layout.add_kv(b.index, KV(1, rank, 0, rotary_size, keys_by_token=True))
    described = Attention(store, count, module.scaling)
    if pairing is None:
        pairing = Pairing.ADJACENT_TO_HALVES if b.config.rope_interleave else Pairing.HALVES
    if not module.is_causal or module.kv_b_proj.bias is not None:
        b.refuse("its attention is not causal, or its kv_b_proj has a bias")

    # Every head reads the latent's error, as it reads that of grouped values.
    b.add_bits(2, module.kv_a_proj_with_mqa, module.kv_b_proj)
    x, first = b.rows(x) if indexer else x, module.first("q_a_proj") or module.q_proj
    rows = b.rows(b.project(x, first, module.kv_a_proj_with_mqa))
    queries, latent, rotary_key = rows.split(first.out_features, rank, rotary_size)
    chosen = Chosen()
    if module.first("q_a_proj"):
        query_latent: Rows = b.norm(queries, module.q_a_layernorm)
        if indexer:
            chosen = indexer(b.rows(x), query_latent := b.rows(query_latent))
        queries = b.rows(b.project(query_latent, module.q_b_proj))
    if b.family.query_scale:
        scale_by_position(b, queries)
    key_size = module.qk_nope_head_dim
    plain, rotary = queries.split_each(count, (1, key_size), (1, rotary_size))

    turning = angles(b, rotary_size)
    b.ops += [ops.Rotate(heads, None, turning, pairing) for heads in (rotary, rotary_key)]
    norm = b.norm_of(module.kv_a_layernorm)
    b.ops.append(ops.WriteKV(None, latent, rotary_key, None, norm, -1, pairing, described))
    to_latent, to_values = _split_expansion(b.linear(module.kv_b_proj), count, key_size)
    absorbed, attended = (b.new_rows(count * rank).heads(rank) for _ in range(2))
    values = b.new_rows(count * module.v_head_dim)
    b.ops.append(ops.ProjectHeads(plain, *to_latent, absorbed))
    b.ops.append(ops.Attend(absorbed, described, attended, None, rotary, *chosen))
    b.ops.append(ops.ProjectHeads(attended, *to_values, values.heads(module.v_head_dim)))
    return project_output(b, values, module)
