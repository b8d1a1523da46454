"""Triton kernels over the packed bytes. A multiply has the CPU's bits, whatever its tiles.

A "block" here is one row's group of 64 weights. docs/formats.md describes the bytes. Kernels are
launched without contraction, so only `tl.fma` fuses a product and a sum.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

# Adding it leaves the nearest integer, ties to even, in a float's low bits.
ROUNDER = tl.constexpr(12582912.0)


class Heads(NamedTuple):
    """A Slice of a buffer, as an argument of a kernel."""

    start: Any  # a tensor that starts at the first token's first head
    token_stride: int
    size: int
    run: int = 1
    stride: int = 0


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
    permutes_bytes: bool  # the device has PTX's `prmt`, which looks up four levels at once
    first_levels: int  # 128 plus the first level, in each byte
    table_0: int  # four levels each
    table_1: int
    table_2: int
    table_3: int


@triton.jit
def head_at(heads, token, head):
    within = head // heads.run * heads.stride + head % heads.run * heads.size
    return heads.start + (token.to(tl.int64) * heads.token_stride + within)


@triton.jit
def nearest_int8(values):
    return (values + ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _rotate(values, N: tl.constexpr):
    """[N, 64] times the normalized Hadamard matrix."""
    values = values * 0.125
    for _ in tl.static_range(6):
        low, high = tl.split(tl.reshape(values, (N, 32, 2)))
        values = tl.reshape(tl.permute(tl.join(low + high, low - high), (0, 2, 1)), (N, 64))
    return values


@triton.jit
def _permute_bytes(low, high, selector):
    """Byte i of the result is the one of these eight that nibble i of `selector` numbers."""
    arguments = [low, high, selector]
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", arguments, tl.int32, True, 1
    )


@triton.jit
def _bytes_of(words, N: tl.constexpr):
    """int32 [N, 16] as int8 [N, 64]."""
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    odd = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    return tl.reshape(tl.join(even, odd), (N, 64))


@triton.jit
def _levels(block, row, L: tl.constexpr, N: tl.constexpr):
    """int8 [N, 64]. A word holds four inputs of a row, and a line of 16 words one per row."""
    first, quad = (block + L.header_bytes // 4 + row % 16)[:, None], tl.arange(0, 16)[None, :]
    if L.bits == 8:
        codes = tl.load(first + quad * 16)
    elif L.bits == 2:
        codes = tl.load(first + quad // 4 * 16) >> (quad % 4 * 2) & 0x03030303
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
    if not L.is_table:
        levels = _bytes_of((codes + L.first_levels) ^ ~0x7F7F7F7F, N)
    elif L.permutes_bytes:
        pairs, zero = codes | codes >> 4, codes * 0
        nibbles = (pairs & 0xFF) | (pairs >> 8 & 0xFF00)
        low = _permute_bytes(zero + L.table_0, zero + L.table_1, nibbles & 0x7777)
        high = _permute_bytes(zero + L.table_2, zero + L.table_3, nibbles & 0x7777)
        levels = _bytes_of(_permute_bytes(low, high, nibbles >> 1 & 0x4444 | 0x3210), N)
    else:
        code = _bytes_of(codes, N).to(tl.int32)
        low = tl.where(code < 4, L.table_0, L.table_1)
        four = tl.where(code < 8, low, tl.where(code < 12, L.table_2, L.table_3))
        levels = (four.to(tl.int32) >> (code % 4 * 8)).to(tl.int8)
    return levels


@triton.jit
def _half(words, entry):
    """Whole words are loaded, because only those can be fetched ahead asynchronously."""
    bits = (tl.load(words + entry // 2) >> (entry % 2 * 16)).to(tl.int16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _field(block, row, group, part, FIELD: tl.constexpr, L: tl.constexpr):
    """Scales (field 0) or minimums (field 1) as they are stored, in float32."""
    entry = (FIELD * L.parts + part) * 16 + row % 16
    if L.scale_type == 0:
        values = _half(block, entry)
    elif L.scale_type == 1:
        values = tl.load(block + entry).to(tl.float32, bitcast=True)
    else:
        stored = tl.load(block + entry // 4) << (24 - entry % 4 * 8) >> 24
        if L.scale_type == 2:
            factors = block - (group % 4 * L.block_bytes + L.factor_bytes) // 4
            values = stored.to(tl.float32) * _half(factors, FIELD * 16 + row % 16)
        else:
            # In two steps, since the lowest powers are not normal numbers.
            first, second = (stored >> 1) + 127 << 23, stored - (stored >> 1) + 127 << 23
            values = first.to(tl.float32, bitcast=True) * second.to(tl.float32, bitcast=True)
    return values


@triton.jit
def _minimums(block, row, group, part, scales, L: tl.constexpr):
    minimums = _field(block, row, group, part, 1, L)
    if L.minimum == 2:
        minimums *= scales
    return minimums


@triton.jit(do_not_specialize=["count"])
def round_inputs(
    inputs, input_scale, order, integers, scales, count, heads, groups,
    L: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """To integers [count, 64] and scales [count], where `count` is tokens by heads by groups."""
    item = tl.minimum(tl.program_id(0) * N + tl.arange(0, N), count - 1)
    slot, within = item // groups, tl.arange(0, 64)[None, :]
    stored = (item % groups * 64)[:, None] + within
    column, exists = stored, stored < inputs.size
    if order is not None:
        column = tl.load(order + stored, exists, 0)
    values = tl.load(head_at(inputs, slot // heads, slot % heads)[:, None] + column, exists, 0)
    values *= tl.load(input_scale + stored)
    if L.rotated:
        values = _rotate(values, N)
    sizes = tl.abs(values)
    scale = tl.div_rn(tl.max(tl.where(within % 32 < 24, sizes * L.headroom, sizes), 1), 127.0)
    # Sums of two have no order. These are of the first pairs of all quads, and of the second.
    for halving in tl.static_range(1, 5):
        sizes = tl.sum(tl.reshape(sizes, (N, 2, 64 >> halving)), 1)
    pairs = tl.sum(tl.reshape(sizes, (N, 2, 2)), 2)
    if L.room != 0:
        scale = tl.maximum(scale, tl.div_rn(tl.max(pairs, 1), 1.0 * L.room))
    inverse = tl.where(scale > 1e-35, tl.div_rn(1.0, tl.maximum(scale, 1e-35)), 0)
    rounded = nearest_int8(values * inverse[:, None])
    tl.store(integers + item.to(tl.int64)[:, None] * 64 + within, rounded)
    # NaN and infinity reach the output through the scale.
    tl.store(scales + item, tl.where(tl.sum(pairs, 1) < float("inf"), scale, float("nan")))


@triton.jit(do_not_specialize=["tokens"])
def multiply(
    panels, integers, scales, bias, lists, output,
    tokens, heads, slots_per_input, matrix_panels, bias_stride, groups, panel_words,
    L: tl.constexpr, ADDS: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """A tile of one of the weight's matrices, on the int8 tensor cores.

    A slot is a token's head in `output`. Each head has its own matrix, unless `lists` has rows of a
    matrix, a count, and room for `tokens` slots, as experts need.
    """
    first = tl.program_id(0) * TOKENS
    index = first + tl.arange(0, TOKENS)
    if lists is None:
        matrix, count = tl.program_id(2), tokens
        slot = tl.minimum(index, count - 1) * heads + matrix
    else:
        listed = lists + tl.program_id(2) * (2 + tokens)
        matrix, count = tl.load(listed), tl.load(listed + 1)
        if first >= count:
            return
        slot = tl.load(listed + 2 + tl.minimum(index, count - 1))
    row, within = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, 64)[:, None]
    # Past the end, the last panel is read again.
    panel = matrix * matrix_panels + tl.minimum(row // 16, (output.size - 1) // 16)
    starts = panels + panel.to(tl.int64) * panel_words
    first_item = (slot // slots_per_input).to(tl.int64) * groups
    totals = tl.zeros((ROWS, TOKENS), tl.float32)
    for group in tl.range(groups, num_stages=STAGES):
        block = starts + (group * L.block_bytes + (group // 4 + 1) * L.factor_bytes) // 4
        levels = _levels(block, row, L, ROWS)
        inputs = tl.load(integers + (first_item + group)[None, :] * 64 + within)
        input_scale = tl.load(scales + first_item + group)
        for part in tl.static_range(L.parts):
            own = inputs
            if L.parts > 1:
                own = tl.where(within // (64 // L.parts) == part, inputs, 0).to(tl.int8)
            sums = tl.dot(levels, own, out_dtype=tl.int32).to(tl.float32)
            weight_scale = _field(block, row, group, part, 0, L)
            totals = tl.fma(sums, weight_scale[:, None] * input_scale[None, :], totals)
            if L.minimum != 0:
                minimums = _minimums(block, row, group, part, weight_scale, L)[:, None]
                input_totals = input_scale * tl.sum(own.to(tl.int32), 0).to(tl.float32)
                minimums, input_totals = tl.broadcast(minimums, input_totals[None, :])
                totals = tl.fma(minimums, input_totals, totals)
    if bias is not None:
        totals += tl.load(bias + matrix * bias_stride + row, row < output.size, 0)[:, None]
    to = head_at(output, slot // heads, slot % heads)[None, :] + row[:, None]
    exists = (row < output.size)[:, None] & (index < count)[None, :]
    if ADDS:
        totals += tl.load(to, exists, 0)
    tl.store(to, totals, exists)


@triton.jit(do_not_specialize=["count"])
def decode_rows(
    panels, ids, input_scale, order, output, count, rows, groups, panel_words,
    L: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """`count` is ids times groups. An id outside the rows gives NaN: checking would stall."""
    item = tl.minimum(tl.program_id(0).to(tl.int64) * N + tl.arange(0, N), count - 1)
    group, row = (item % groups).to(tl.int32), tl.load(ids + item // groups)
    exists, within = (row >= 0) & (row < rows), tl.arange(0, 64)[None, :]
    row = tl.where(exists, row, 0).to(tl.int32)
    block = panels + (row // 16).to(tl.int64) * panel_words
    block += (group * L.block_bytes + (group // 4 + 1) * L.factor_bytes) // 4
    levels, part = _levels(block, row, L, N).to(tl.float32), within // (64 // L.parts)
    scales = _field(block[:, None], row[:, None], group[:, None], part, 0, L)
    values = levels * scales
    if L.minimum != 0:
        values += _minimums(block[:, None], row[:, None], group[:, None], part, scales, L)
    if L.rotated:
        values = _rotate(values, N)
    stored = group[:, None] * 64 + within
    values = tl.where(exists[:, None], values * tl.load(input_scale + stored), float("nan"))
    column = stored
    if order is not None:
        column = tl.load(order + stored, stored < output.size, 0)
    tl.store(head_at(output, item // groups, 0)[:, None] + column, values, stored < output.size)
