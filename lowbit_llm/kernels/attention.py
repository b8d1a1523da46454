"""Attention over cached pages, for layers that are not fused as a whole."""

from collections.abc import Sequence
from typing import Any

import torch

from . import structs
from .library import call, empty_floats, float_pointer
from .pages import Pages, PageShape


def _describe(
    shape: PageShape, layer: int, heads: int, scale: float, window: int = 0, soft_cap: float = 0
) -> structs.Attention:
    if shape.problem or shape.index_run:
        raise ValueError(shape.problem or "an indexer's pages hold no keys and values")
    if heads <= 0 or heads % shape.kv_heads:
        raise ValueError(f"its {heads} heads do not divide among {shape.kv_heads} KV heads")
    if not 0 <= layer < shape.layers or window < 0:
        raise ValueError(f"cache layer {layer} of {shape.layers}, or window {window}, is invalid")
    window = min(window, 2**31 - 1)
    cache = {"int8_cache": shape.int8, "keys_by_token": shape.keys_by_token, "cache_layer": layer}
    cache["packed_bits"] = shape.packed_bits
    return structs.Attention(
        heads, shape.kv_heads, *shape.sizes, window, scale=scale, soft_cap=soft_cap, **cache
    )


def _sequences(rows: Sequence[Pages], pasts: Sequence[int], counts: Sequence[int]) -> Any:
    sequences = (structs.Sequence * len(rows))()
    for sequence, row, past, count in zip(sequences, rows, pasts, counts, strict=True):
        sequence.pages[0], sequence.past, sequence.tokens = row.table_address, past, count
    return sequences


def append(
    rows: Sequence[Pages],
    layer: int,
    pasts: Sequence[int],
    counts: Sequence[int],
    keys: torch.Tensor,
    values: torch.Tensor,
) -> None:
    """Caches keys and values [sum(counts), kv_heads, size] after each row's past."""
    shape = rows[0].shape
    attention = _describe(shape, layer, shape.kv_heads, 1.0)
    if rows[0].device.type != "cpu":
        parts = zip(rows, pasts, keys.split(list(counts)), values.split(list(counts)), strict=True)
        for row, past, own_keys, own_values in parts:
            row.reserve(past, len(own_keys), window=1)
            row.write(layer, past, own_keys, own_values)
        return
    pointers = [
        float_pointer(states, sum(counts), shape.kv_heads, size)
        for states, size in zip((keys, values), shape.sizes, strict=True)
    ]
    for row, past, count in zip(rows, pasts, counts, strict=True):
        row.reserve(past, count, window=1)
    call("lowbit_append", attention, _sequences(rows, pasts, counts), len(rows), *pointers)


def attend(
    rows: Sequence[Pages],
    layer: int,
    pasts: Sequence[int],
    counts: Sequence[int],
    queries: torch.Tensor,
    scale: float,
    window: int = 0,
    soft_cap: float = 0,
) -> torch.Tensor:
    """Causal attention of queries [sum(counts), heads, head_size] whose keys are cached."""
    shape, heads = rows[0].shape, queries.shape[1]
    attention = _describe(shape, layer, heads, scale, window, soft_cap)
    pointer = float_pointer(queries, sum(counts), heads, shape.head_size)
    for row, past, count in zip(rows, pasts, counts, strict=True):
        if past < 0 or not row.holds_window(past, window) or not row.holds_window(past + count, 1):
            raise ValueError(f"the cache does not hold tokens {past} to {past + count}")
    output = empty_floats(len(queries), heads, shape.sizes[1])
    sequences = _sequences(rows, pasts, counts)
    call("lowbit_attend", attention, sequences, len(rows), pointer, output.data_ptr())
    return output
