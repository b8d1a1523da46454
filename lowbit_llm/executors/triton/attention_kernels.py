"""Writes to the paged KV cache, and attends to it. kernels/csrc/ops.h describes a page.

Blocks of keys are dealt out in turn to a fixed number of lanes, which are then merged in
order. A block that a query does not see changes no bit of its sums, so it does not matter which
other queries share its tile.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...devices.triton_kernels import follow_last_kernel, head_at, nearest_int8
from .rowwise_kernels import normalize_heads, tanh
from .tables import PAGE_TOKENS, SEQUENCE_WORDS

_NO_SCORE = tl.constexpr(-1e30)


class Cache(NamedTuple):
    """A KV head's part of a page, as constants of a kernel."""

    key_size: int
    value_size: int
    key_width: int  # the sizes, rounded up to powers of two
    value_width: int
    int8: bool
    by_token: bool
    values_at: int  # in bytes
    scales_at: int
    head_bytes: int


class Tile(NamedTuple):
    """Its rows are tokens by heads."""

    rows: int
    heads: int
    tokens: int
    keys: int  # in a block
    outputs: int  # a head's, rounded up to a power of two
    lanes: int
    merges: bool  # a program takes the lanes in turn, since there are queries enough to fill a GPU


@triton.jit
def page_table(sequences, sequence, pool):
    return tl.load(sequences + sequence * SEQUENCE_WORDS + pool).to(tl.pointer_type(tl.int64))


@triton.jit
def as_halves(values):
    """[rows, size] in float16, and the powers of two that brought each row into its range."""
    largest = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-30)
    power = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.div_rn(values, power).to(tl.float16), power


@triton.jit
def to_half(values):
    return tl.where(values < -65504, -65504.0, tl.where(values > 65504, 65504.0, values)).to(
        tl.float16
    )


@triton.jit
def _elements(address, C: tl.constexpr):
    if C.int8:
        pointer = address.to(tl.pointer_type(tl.int8))
    else:
        pointer = address.to(tl.pointer_type(tl.float16))
    return tl.multiple_of(pointer, 16)


@triton.jit
def _scales(address, C: tl.constexpr):
    return (address + C.scales_at).to(tl.pointer_type(tl.float32))


@triton.jit
def _write_head(values, size, to, step, scale_at, C: tl.constexpr):
    """`values` [1, a power of two] are zero past `size`."""
    column = tl.arange(0, values.shape[1])[None, :]
    if C.int8:
        scale = tl.div_rn(tl.max(tl.abs(values)), 127.0)
        inverse = tl.where(scale > 1e-35, tl.div_rn(1.0, tl.maximum(scale, 1e-35)), 0)
        tl.store(to + column * step, nearest_int8(values * inverse), column < size)
        tl.store(scale_at, scale + tl.sum(values * 0))  # NaN passes on through the scale
    else:
        tl.store(to + column * step, to_half(values), column < size)


@triton.jit(do_not_specialize=["pool", "first_head"])
def write_cache(
    queries, keys, values, query_norm, key_norm, angles, tokens, sequences, pool, first_head,
    heads, kv_heads, PAIRING: tl.constexpr, HEADS: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """One KV head of one token. The programs after those normalize and turn HEADS queries each."""
    follow_last_kernel()
    row, head = tl.program_id(0), tl.program_id(1)
    sequence, position = tl.load(tokens.sequence + row), tl.load(tokens.position + row)
    if sequence < 0:
        return
    if head >= kv_heads:
        if queries is not None:
            some = (head - kv_heads) * HEADS + tl.arange(0, HEADS)[:, None]
            normalize_heads(
                queries, queries, row, some, heads, query_norm, angles, PAIRING, False, C.key_width
            )
        return
    page = tl.load(page_table(sequences, sequence, pool) + position // PAGE_TOKENS)
    address, slot = page + (first_head + head) * C.head_bytes, position % PAGE_TOKENS
    column, own = tl.arange(0, C.value_width)[None, :], head + tl.zeros((1, 1), tl.int32)
    value = tl.load(head_at(values, row, head) + column, column < C.value_size, 0)
    key = normalize_heads(
        keys, keys, row, own, kv_heads, key_norm, angles, PAIRING, False, C.key_width
    )
    key = tl.where(tl.arange(0, C.key_width)[None, :] < C.key_size, key, 0)
    if C.by_token:
        key_at, step = _elements(address, C) + slot * C.key_size, 1
    else:
        key_at, step = _elements(address, C) + slot, PAGE_TOKENS
    value_at = _elements(address + C.values_at, C) + slot * C.value_size
    _write_head(key, C.key_size, key_at, step, _scales(address, C) + slot, C)
    _write_head(value, C.value_size, value_at, 1, _scales(address, C) + PAGE_TOKENS + slot, C)


@triton.jit
def _read_rows(starts, scale_at, is_held, size, C: tl.constexpr, SIZE: tl.constexpr):
    """float16 [keys, SIZE]"""
    column = tl.arange(0, SIZE)[None, :]
    rows = tl.load(starts[:, None] + column, is_held[:, None] & (column < size), 0)
    if C.int8:
        rows = to_half(rows.to(tl.float32) * tl.load(scale_at, is_held, 0)[:, None])
    return rows


@triton.jit
def _read_queries(queries, row, head, exists, SIZE: tl.constexpr):
    column = tl.arange(0, SIZE)[None, :]
    at = head_at(queries, row, head)[:, None] + column
    return as_halves(tl.load(at, exists[:, None] & (column < queries.size), 0))


@triton.jit
def _before_lanes(sinks, head, exists, ROWS: tl.constexpr, T: tl.constexpr):
    """The largest score, the total weight and the weighted sums. A sink is a key without value."""
    top, weight = tl.full((ROWS,), _NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        top, weight = tl.load(sinks + head, exists, 0), weight + 1
    return top, weight, tl.zeros((ROWS, T.outputs), tl.float32)


@triton.jit
def _with_lane(merged, largest, total, summed):
    top, weight, sums = merged
    raised = tl.maximum(top, largest)
    old, new = tl.exp(top - raised), tl.exp(largest - raised)
    added = tl.where(total[:, None] != 0, summed * new[:, None], 0)
    return raised, weight * old + total * new, sums * old[:, None] + added


@triton.jit
def _store_merged(merged, output, row, head, exists, T: tl.constexpr):
    column = tl.arange(0, T.outputs)[None, :]
    at, result = head_at(output, row, head)[:, None] + column, merged[2] / merged[1][:, None]
    tl.store(at, result, exists[:, None] & (column < output.size))


@triton.jit(do_not_specialize=["pool", "first_head"])
def attend(
    queries, value_queries, chosen, tokens, ahead, behind, sequences, sums, weights, sinks, output,
    pool, first_head, heads, group, window, chosen_run, scale, soft_cap,
    IS_CHUNKED: tl.constexpr, C: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """A tile of queries that share a KV head. A tile starts at its program's row.

    Unless it merges, it takes one lane. It then leaves weighted `sums` [rows, heads, lanes,
    outputs] and, in `weights` [rows, heads, lanes, 2], the largest score and the total weight.
    """
    follow_last_kernel()
    own = tl.program_id(0)
    sequence = tl.load(tokens.sequence + own)
    if (sequence < 0) | ((own % T.tokens != 0) & (tl.load(tokens.index + own) != 0)):
        return
    length = tl.minimum(tl.load(tokens.left + own).to(tl.int32), T.tokens - own % T.tokens)
    tiles = (group + T.heads - 1) // T.heads
    kv_head, token = tl.program_id(1) // tiles, tl.arange(0, T.rows) // T.heads
    in_group = tl.program_id(1) % tiles * T.heads + tl.arange(0, T.rows) % T.heads
    exists, head = (token < length) & (in_group < group), kv_head * group + in_group
    row = own + tl.minimum(token, length - 1)

    # Each query sees the keys [begin, end).
    position = tl.load(tokens.position + row).to(tl.int32)
    begin, end = position * 0, position + 1 + tl.load(ahead + row).to(tl.int32)
    if IS_CHUNKED:
        begin = position // window * window
    elif window is not None:
        begin = tl.maximum(position + 1 - window, 0)
        if behind is not None:
            begin = tl.minimum(begin, position - tl.load(behind + row).to(tl.int32))
    lowest, highest = tl.min(begin), tl.max(end)
    if chosen is None:
        first_block, entries = lowest // T.keys, highest
    else:
        # The entries are the keys of the chosen runs, and then those of the unfinished one.
        unfinished = (tl.max(position) + 1) // chosen_run
        whole = tl.minimum(unfinished, chosen.size)
        first_block, entries = lowest * 0, (whole + 1) * chosen_run
    first_lane, end_lane = 0, tl.minimum(tl.cdiv(entries, T.keys), T.lanes)
    item = ((own + token) * heads + head) * T.lanes + tl.program_id(2)
    if not T.merges:
        if tl.program_id(2) >= end_lane:
            tl.store(weights + 2 * item, _NO_SCORE, exists)
            tl.store(weights + 2 * item + 1, 0.0, exists)
            return
        first_lane, end_lane = tl.program_id(2), tl.program_id(2) + 1

    table, offset = page_table(sequences, sequence, pool), (first_head + kv_head) * C.head_bytes
    query, power = _read_queries(queries, row, head, exists, C.key_width)
    if value_queries is not None:
        value_query, value_power = _read_queries(value_queries, row, head, exists, C.value_width)
    merged = _before_lanes(sinks, head, exists, T.rows, T)
    for lane in range(first_lane, end_lane):
        own_block = first_block + (lane + T.lanes - first_block % T.lanes) % T.lanes
        largest, total, summed = _before_lanes(None, head, exists, T.rows, T)
        for first in range(own_block * T.keys, entries, T.lanes * T.keys):
            key = first + tl.arange(0, T.keys)
            if chosen is None:
                is_held = (key >= lowest) & (key < highest)
                address = tl.load(table + first // PAGE_TOKENS) + offset
            else:
                rank = key // chosen_run
                run = tl.load(head_at(chosen, own, 0) + rank, rank < whole, 0).to(tl.int32)
                key = tl.where(rank < whole, run, unfinished) * chosen_run + key % chosen_run
                is_held = (rank <= whole) & (key >= lowest) & (key < highest)
                address = tl.load(table + key // PAGE_TOKENS, is_held, 0) + offset
            slot = key % PAGE_TOKENS
            scale_at = _scales(address, C) + slot
            starts = _elements(address + C.values_at, C) + slot * C.value_size
            values = _read_rows(
                starts, scale_at + PAGE_TOKENS, is_held, C.value_size, C, C.value_width
            )
            if C.by_token:
                starts = _elements(address, C) + slot * C.key_size
                keys = _read_rows(starts, scale_at, is_held, C.key_size, C, C.key_width)
                scores = tl.dot(query, tl.trans(keys)) * power
            else:
                # Slots that were never written spoil only their own scores, which are dropped.
                column = tl.arange(0, C.key_width)[:, None]
                at = _elements(address, C) + column * PAGE_TOKENS + slot[None, :]
                scores = tl.dot(query, tl.load(at, column < C.key_size, 0).to(tl.float16)) * power
                if C.int8:
                    scores *= tl.load(scale_at)[None, :]
            if value_queries is not None:
                scores += tl.dot(value_query, tl.trans(values)) * value_power
            scores *= scale
            if soft_cap is not None:
                scores = tanh(scores / soft_cap) * soft_cap
            is_seen = (
                is_held[None, :] & (key[None, :] >= begin[:, None]) & (key[None, :] < end[:, None])
            )
            scores = tl.where(is_seen, scores, -float("inf"))
            raised = tl.maximum(largest, tl.max(scores, 1))
            shrink, shares = (
                tl.exp(largest - raised),
                tl.exp(scores - raised[:, None]).to(tl.float16),
            )
            largest, total = raised, total * shrink + tl.sum(shares.to(tl.float32), 1)
            if value_queries is None:
                summed = tl.dot(shares, values, summed * shrink[:, None])
            else:
                summed = tl.dot(shares, keys, summed * shrink[:, None])
        if T.merges:
            merged = _with_lane(merged, largest, total, summed)
        else:
            tl.store(weights + 2 * item, largest, exists)
            tl.store(weights + 2 * item + 1, total, exists)
            at = sums + item[:, None] * T.outputs + tl.arange(0, T.outputs)[None, :]
            tl.store(at, summed, (exists & (total != 0))[:, None])
    if T.merges:
        _store_merged(merged, output, row, head, exists, T)


@triton.jit
def merge_lanes(sums, weights, sinks, tokens, output, heads, T: tl.constexpr):
    """One head of one token."""
    follow_last_kernel()
    row, head = tl.program_id(0), tl.program_id(1) + tl.zeros((1,), tl.int32)
    if tl.load(tokens.sequence + row) < 0:
        return
    # All loads come first, so that they are under way together. An empty lane's sums are ignored.
    largest, totals, summed = (), (), ()
    for lane in tl.static_range(T.lanes):
        item = (row * heads + head) * T.lanes + lane
        largest += (tl.load(weights + 2 * item),)
        totals += (tl.load(weights + 2 * item + 1),)
        summed += (tl.load(sums + item[:, None] * T.outputs + tl.arange(0, T.outputs)[None, :]),)
    merged = _before_lanes(sinks, head, head < heads, 1, T)
    for lane in tl.static_range(T.lanes):
        merged = _with_lane(merged, largest[lane], totals[lane], summed[lane])
    _store_merged(merged, output, row, head, head < heads, T)
