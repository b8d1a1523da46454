"""Attention over cached pages, for layers that are not fused as a whole."""

from collections.abc import Sequence

import torch

from . import structs
from .library import call, empty_floats, float_pointer
from .pages import Pages, PageShape


def describe_attention(
    shape: PageShape, layer: int, heads: int, scale: float, window: int = 0, soft_cap: float = 0
) -> structs.Attention:
    if not shape.is_supported:
        raise ValueError(
            f"its head size, {shape.head_size}, is not a multiple of 16 "
            f"up to {structs.MAX_HEAD_SIZE}"
        )
    if heads <= 0 or heads % shape.kv_heads:
        raise ValueError(f"its {heads} heads do not divide among {shape.kv_heads} KV heads")
    if not 0 <= layer < shape.layers or window < 0:
        raise ValueError(f"cache layer {layer} of {shape.layers}, or window {window}, is invalid")
    window = min(window, 2**31 - 1)
    return structs.Attention(
        heads, shape.kv_heads, shape.head_size, window, scale, soft_cap, shape.int8, layer
    )


def append(
    rows: Sequence[Pages],
    layer: int,
    pasts: Sequence[int],
    counts: Sequence[int],
    keys: torch.Tensor,
    values: torch.Tensor,
) -> None:
    """Caches keys and values [sum(counts), kv_heads, head_size] after each row's past."""
    shape = rows[0].shape
    attention = describe_attention(shape, layer, shape.kv_heads, 1.0)
    size = (sum(counts), shape.kv_heads, shape.head_size)
    pointers = float_pointer(keys, *size), float_pointer(values, *size)
    sequences = [row.for_writing(*span) for row, *span in zip(rows, pasts, counts, strict=True)]
    call(
        "lowbit_append", attention, (structs.Sequence * len(rows))(*sequences), len(rows), *pointers
    )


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
    attention = describe_attention(shape, layer, heads, scale, window, soft_cap)
    pointer = float_pointer(queries, sum(counts), heads, shape.head_size)
    sequences = [row.for_reading(*span) for row, *span in zip(rows, pasts, counts, strict=True)]
    output = empty_floats(*queries.shape)
    array = (structs.Sequence * len(rows))(*sequences)
    call("lowbit_attend", attention, array, len(rows), pointer, output.data_ptr())
    return output
