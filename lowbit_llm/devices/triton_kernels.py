"""Triton kernels over the packed bytes. They round inputs to int8 per group, as the CPU does.

A "block" here is one row's group of 64 weights. docs/formats.md describes the bytes.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Layout(NamedTuple):
    """A Format, as constants of a kernel."""

    bits: int
    parts: int
    scale_type: int
    minimum: int
    rotated: bool
    header_bytes: int
    block_bytes: int
    factor_bytes: int
    headroom: float
    room: int  # for the 16-bit sums of narrow formats; 0: no limit
    is_table: bool
    first_level: int
    table_0: int  # four levels each
    table_1: int
    table_2: int
    table_3: int


@triton.jit
def _rotate(values, N: tl.constexpr):
    """[N, 64] times the normalized Hadamard matrix."""
    values = values * 0.125
    for _ in tl.static_range(6):
        low, high = tl.split(tl.reshape(values, (N, 32, 2)))
        values = tl.reshape(tl.permute(tl.join(low + high, low - high), (0, 2, 1)), (N, 64))
    return values


@triton.jit
def _block_at(row, group, panel_bytes, L: tl.constexpr):
    panel_at = (row // 16).to(tl.int64) * panel_bytes
    return panel_at + group * L.block_bytes + (group // 4 + 1) * L.factor_bytes


@triton.jit
def _levels(panels, block_at, row, L: tl.constexpr, N: tl.constexpr):
    """int32 [N, 64]. A word holds four inputs of a row, and a line of 16 words one per row."""
    words = panels.to(tl.pointer_type(tl.int32))
    first = (words + (block_at + L.header_bytes) // 4 + row % 16)[:, None]
    quad = tl.arange(0, 16)[None, :]
    if L.bits == 8:
        codes = tl.load(first + quad * 16)
    elif L.bits == 4:
        codes = tl.load(first + quad // 2 * 16) >> (quad % 2 * 4) & 0x0F0F0F0F
    elif L.bits == 5:
        step, within = first + quad // 8 * 80, quad % 8
        codes = tl.load(step + within // 2 * 16) >> (within % 2 * 4) & 0x0F0F0F0F
        codes |= (tl.load(step + 64) >> within & 0x01010101) << 4
    else:
        # Three lines, whose top bits form a fourth.
        per_line: tl.constexpr = 6 // L.bits
        step, line = first + quad // (4 * per_line) * 48, quad // per_line % 4
        a, b, c = tl.load(step), tl.load(step + 16), tl.load(step + 32)
        if L.bits == 6:
            fourth = (a >> 6 & 0x03030303) | (b >> 4 & 0x0C0C0C0C) | (c >> 2 & 0x30303030)
        else:
            fourth = (a >> 3 & 0x11111111) | (b >> 2 & 0x22222222) | (c >> 1 & 0x44444444)
        codes = tl.where(line < 2, tl.where(line == 0, a, b), tl.where(line == 2, c, fourth))
        codes = codes >> (quad % per_line * 4) & ((1 << L.bits) - 1) * 0x01010101
    codes = tl.reshape(codes[:, :, None] >> (tl.arange(0, 4) * 8)[None, None, :] & 255, (N, 64))
    if L.is_table:
        low = tl.where(codes < 4, L.table_0, L.table_1)
        four = tl.where(codes < 8, low, tl.where(codes < 12, L.table_2, L.table_3))
        levels = four.to(tl.int32) << (24 - codes % 4 * 8) >> 24
    else:
        levels = codes + L.first_level
    return levels


@triton.jit
def _field(panels, block_at, row, group, part, FIELD: tl.constexpr, L: tl.constexpr):
    """Scales (field 0) or minimums (field 1) as they are stored, in float32."""
    entry = (FIELD * L.parts + part) * 16 + row % 16
    halves = panels.to(tl.pointer_type(tl.float16))
    if L.scale_type == 0:
        values = tl.load(halves + block_at // 2 + entry).to(tl.float32)
    elif L.scale_type == 1:
        values = tl.load(panels.to(tl.pointer_type(tl.float32)) + block_at // 4 + entry)
    else:
        values = tl.load(panels.to(tl.pointer_type(tl.int8)) + block_at + entry).to(tl.float32)
        if L.scale_type == 2:
            factors_at = block_at - group % 4 * L.block_bytes - L.factor_bytes
            values *= tl.load(halves + factors_at // 2 + FIELD * 16 + row % 16).to(tl.float32)
        else:
            values = tl.exp2(values)
    return values


@triton.jit
def _scaled(sums, input_sums, panels, block_at, row, group, part, L: tl.constexpr):
    """scale * sums + minimum * input_sums. The arguments broadcast."""
    scales = _field(panels, block_at, row, group, part, 0, L)
    values = scales * sums
    if L.minimum != 0:
        minimums = _field(panels, block_at, row, group, part, 1, L)
        if L.minimum == 2:
            minimums *= scales
        values += minimums * input_sums
    return values


@triton.jit
def round_inputs(
    inputs, input_scale, order, integers, scales, count, groups, columns,
    L: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """inputs [tokens, columns] to integers [count, 64] and scales [count]: tokens by groups."""
    item = tl.minimum(tl.program_id(0).to(tl.int64) * N + tl.arange(0, N), count - 1)
    within = tl.arange(0, 64)[None, :]
    stored = (item % groups * 64)[:, None] + within
    column = stored
    if order is not None:
        column = tl.load(order + stored, stored < columns, 0).to(tl.int64)
    values = tl.load(inputs + (item // groups * columns)[:, None] + column, stored < columns, 0)
    values = values.to(tl.float32) * tl.load(input_scale + stored)
    if L.rotated:
        values = _rotate(values, N)
    sizes = tl.abs(values)
    scale = tl.max(tl.where(within % 32 < 24, sizes * L.headroom, sizes), 1) / 127
    if L.room != 0:
        first_pairs = tl.sum(tl.where(within % 4 < 2, sizes, 0), 1)
        second_pairs = tl.sum(tl.where(within % 4 < 2, 0, sizes), 1)
        scale = tl.maximum(scale, tl.maximum(first_pairs, second_pairs) / L.room)
    inverse = tl.where(scale > 1e-35, 1 / tl.maximum(scale, 1e-35), 0)
    rounded = tl.floor(values * inverse[:, None] + 0.5)
    tl.store(integers + item[:, None] * 64 + within, rounded.to(tl.int8))
    # NaN and infinity reach the output through the scale.
    tl.store(scales + item, scale + 0 * tl.sum(sizes, 1))


@triton.jit
def multiply_one(
    panels, integers, scales, chosen, output, rows, expert_rows, groups, panel_bytes,
    L: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    """One panel times one token, GROUPS groups at a time. `chosen` gives each token's expert."""
    N: tl.constexpr = 16 * GROUPS
    token, block = tl.program_id(1).to(tl.int64), tl.arange(0, N)
    row = tl.program_id(0) * 16 + block % 16
    if chosen is not None:
        row += tl.load(chosen + token).to(tl.int32) * expert_rows
    part, totals = tl.arange(0, L.parts)[None, :], tl.zeros((N,), tl.float32)
    for first in range(0, groups, GROUPS):
        exists = first + block // 16 < groups
        group = tl.minimum(first + block // 16, groups - 1)
        block_at, item = _block_at(row, group, panel_bytes, L), token * groups + group
        inputs = tl.load(integers + item[:, None] * 64 + tl.arange(0, 64)[None, :]).to(tl.int32)
        products = _levels(panels, block_at, row, L, N) * inputs
        sums = tl.sum(tl.reshape(products, (N, L.parts, 64 // L.parts)), 2)
        input_sums = tl.sum(tl.reshape(inputs, (N, L.parts, 64 // L.parts)), 2)
        values = _scaled(
            sums, input_sums, panels, block_at[:, None], row[:, None], group[:, None], part, L
        )
        totals += tl.where(exists, tl.sum(values, 1) * tl.load(scales + item), 0)
    own = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(output + token * rows + own, tl.sum(tl.reshape(totals, (GROUPS, 16)), 0), own < rows)


@triton.jit
def multiply_many(
    panels, integers, scales, output, tokens, rows, groups, panel_bytes,
    L: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """A tile of tokens by rows, on the int8 tensor cores."""
    # Past the end, the last token or row is computed again.
    token = tl.minimum(tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tokens - 1).to(tl.int64)
    row = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS), rows - 1)
    within, totals = tl.arange(0, 64)[None, :], tl.zeros((TOKENS, ROWS), tl.float32)
    for group in range(groups):
        block_at, item = _block_at(row, group, panel_bytes, L), token * groups + group
        levels = tl.trans(_levels(panels, block_at, row, L, ROWS).to(tl.int8))
        inputs, scale = tl.load(integers + item[:, None] * 64 + within), tl.load(scales + item)
        for part in tl.static_range(L.parts):
            own = tl.where(within // (64 // L.parts) == part, inputs, 0).to(tl.int8)
            sums = tl.dot(own, levels, out_dtype=tl.int32)
            input_sums = tl.sum(own.to(tl.int32), 1)[:, None]
            totals += scale[:, None] * _scaled(
                sums, input_sums, panels, block_at[None, :], row[None, :], group, part, L
            )
    tl.store(output + token[:, None] * rows + row[None, :], totals)


@triton.jit
def decode_rows(
    panels, ids, input_scale, order, output, count, rows, groups, columns, panel_bytes,
    L: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """`count` is ids times groups. An id outside the rows gives NaN: checking would stall."""
    item = tl.minimum(tl.program_id(0).to(tl.int64) * N + tl.arange(0, N), count - 1)
    group, row, within = item % groups, tl.load(ids + item // groups), tl.arange(0, 64)[None, :]
    exists = (row >= 0) & (row < rows)
    row = tl.where(exists, row, 0)
    block_at = _block_at(row, group, panel_bytes, L)
    levels, part = _levels(panels, block_at, row, L, N), within // (64 // L.parts)
    values = _scaled(levels, 1.0, panels, block_at[:, None], row[:, None], group[:, None], part, L)
    if L.rotated:
        values = _rotate(values, N)
    stored = group[:, None] * 64 + within
    values = tl.where(exists[:, None], values * tl.load(input_scale + stored), float("nan"))
    column = stored
    if order is not None:
        column = tl.load(order + stored, stored < columns, 0).to(tl.int64)
    tl.store(output + (item // groups * columns)[:, None] + column, values, stored < columns)
