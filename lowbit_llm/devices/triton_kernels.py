"""Triton code that reads the packed bytes, and rounds inputs for them as the CPU does.

docs/formats.md describes the bytes. A word holds a quad, four inputs of a row, and a line has a
word for each of a panel's 16 rows. Kernels are launched without contraction, so only `tl.fma` fuses
a product and a sum.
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
    has_ptx: bool  # its `prmt` looks up four levels at once
    step_lines: int  # the fewest lines that hold whole quads
    step_quads: int
    first_levels: int  # 128 plus the first level, in each byte
    table_0: int  # four levels each
    table_1: int
    table_2: int
    table_3: int


class Rounded(NamedTuple):
    """Inputs in int8, and what a weight wants done to them first."""

    integers: Any  # [tokens, heads, groups, 64]
    scales: Any  # [tokens, heads, groups]
    groups: int
    input_scale: Any
    order: Any


@triton.jit
def follow_last_kernel():
    """Every kernel calls it before it touches a buffer, and before it may return.

    From Hopper on, a kernel is started while the last one still runs, which hides its launch.
    """
    if tl.target_info.cuda_capability_geq(9):
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def head_at(heads, token, head):
    within = head // heads.run * heads.stride + head % heads.run * heads.size
    return heads.start + (token.to(tl.int64) * heads.token_stride + within)


@triton.jit
def nearest_int8(values):
    return (values + ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _rotate(values, N: tl.constexpr):
    """[N, 64] times the normalized Hadamard matrix. Sums of pairs need no shared memory."""
    values, signs = values * 0.125, 1.0 - 2.0 * tl.arange(0, 2)[None, :, None]
    for stage in tl.static_range(6):
        pairs = tl.reshape(values, (N * 32 >> stage, 2, 1 << stage))
        sums = tl.sum(pairs, 1, keep_dims=True)
        values = tl.where(signs > 0, sums, tl.sum(pairs * signs, 1, keep_dims=True))
    return tl.reshape(values, (N, 64))


@triton.jit
def permute_bytes(low, high, selector):
    """Byte i of the result is the one of these eight that nibble i of `selector` numbers."""
    arguments = [low, high, selector]
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", arguments, tl.int32, True, 1
    )


@triton.jit
def look_up_nibbles(word, L: tl.constexpr):
    """The levels of a word's first four nibbles, and of its last four."""
    places, halves = word & 0x77777777, word >> 1 & 0x44444444 | 0x32103210
    found = ()
    for half in tl.static_range(2):
        levels = permute_bytes(L.table_0, L.table_1, places >> 16 * half)
        if L.bits == 4:
            high = permute_bytes(L.table_2, L.table_3, places >> 16 * half)
            levels = permute_bytes(levels, high, halves >> 16 * half)
        found += (levels,)
    return found


@triton.jit
def _look_up_bytes(codes, L: tl.constexpr):
    levels = codes * 0
    for byte in tl.static_range(4):
        code = codes >> 8 * byte & 15
        low = tl.where(code < 4, L.table_0, L.table_1)
        four = tl.where(code < 8, low, tl.where(code < 12, L.table_2, L.table_3))
        levels |= (four.to(tl.int32) >> code % 4 * 8 & 255) << 8 * byte
    return levels


@triton.jit
def lines_of_codes(at, L: tl.constexpr):
    """The words of a step. Of 3 and 6 bits, the top bits of three lines form a fourth."""
    lines = ()
    for line in tl.static_range(L.step_lines):
        lines += (tl.load(at + 16 * line),)
    if L.bits == 6:
        a, b, c = lines
        lines += ((a >> 6 & 0x03030303) | (b >> 4 & 0x0C0C0C0C) | (c >> 2 & 0x30303030),)
    elif L.bits == 3:
        a, b, c = lines
        lines += ((a >> 3 & 0x11111111) | (b >> 2 & 0x22222222) | (c >> 1 & 0x44444444),)
    return lines


@triton.jit
def quad_of_levels(lines, QUAD: tl.constexpr, L: tl.constexpr):
    """Four int8 levels in a word."""
    per_line: tl.constexpr = 4 if L.bits == 2 else 1 if L.bits > 5 else 2
    word = lines[QUAD // per_line]
    if L.is_table and L.has_ptx and L.bits > 2:
        first, last = look_up_nibbles(word, L)
        levels = permute_bytes(first, last, 0x6420 + 0x1111 * (QUAD % 2))
    elif L.bits == 8:
        levels = word ^ ~0x7F7F7F7F
    else:
        mask: tl.constexpr = 0x0F0F0F0F if L.bits == 5 else (2**L.bits - 1) * 0x01010101
        codes = word >> QUAD % per_line * (8 // per_line) & mask
        if L.bits == 5:
            codes |= (lines[4] >> QUAD & 0x01010101) << 4
        if not L.is_table:
            levels = (codes + L.first_levels) ^ ~0x7F7F7F7F
        elif L.has_ptx:
            pairs = codes | codes >> 4
            levels = permute_bytes(L.table_0, L.table_1, (pairs & 0xFF) | (pairs >> 8 & 0xFF00))
        else:
            levels = _look_up_bytes(codes, L)
    return levels


@triton.jit
def _joined(lines, FIRST: tl.constexpr, STRIDE: tl.constexpr, L: tl.constexpr):
    """Every STRIDE-th quad from the FIRST, along new axes of size two."""
    if L.step_quads == STRIDE:
        quads = quad_of_levels(lines, FIRST, L)
    else:
        even = _joined(lines, FIRST, 2 * STRIDE, L)
        quads = tl.join(even, _joined(lines, FIRST + STRIDE, 2 * STRIDE, L))
    return quads


@triton.jit
def levels_of(block, row, L: tl.constexpr, N: tl.constexpr):
    """int8 [N, 64]."""
    steps = tl.arange(0, 16 // L.step_quads)[None, :] * (16 * L.step_lines)
    lines = lines_of_codes((block + L.header_bytes // 4 + row % 16)[:, None] + steps, L)
    words = _joined(lines, 0, 1, L)
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    odd = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    return tl.reshape(tl.join(even, odd), (N, 64))


@triton.jit
def block_at(panels, panel, group, groups, L: tl.constexpr):
    words = groups * (L.block_bytes // 4) + (groups + 3) // 4 * (L.factor_bytes // 4)
    within = group * (L.block_bytes // 4) + (group // 4 + 1) * (L.factor_bytes // 4)
    return panels + panel.to(tl.int64) * words + within


@triton.jit
def _half(words, entry):
    return tl.load(words.to(tl.pointer_type(tl.float16)) + entry).to(tl.float32)


@triton.jit
def field_of(block, row, group, part, FIELD: tl.constexpr, L: tl.constexpr):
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
def minimums_of(block, row, group, part, scales, L: tl.constexpr):
    minimums = field_of(block, row, group, part, 1, L)
    if L.minimum == 2:
        minimums *= scales
    return minimums


@triton.jit
def columns_of(group, size, order):
    """The inputs [N, 64] that these groups multiply, and whether they exist."""
    column = group[:, None] * 64 + tl.arange(0, 64)[None, :]
    exists = column < size
    if order is not None:
        column = tl.load(order + column, exists, 0)
    return column, exists


@triton.jit
def store_rounded(values, slot, group, to, L: tl.constexpr, N: tl.constexpr):
    """`values` are [N, 64], in the order of `columns_of`."""
    item, within = slot * to.groups + group, tl.arange(0, 64)[None, :]
    values *= tl.load(to.input_scale + group[:, None] * 64 + within)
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
    tl.store(to.integers + item.to(tl.int64)[:, None] * 64 + within, rounded)
    # NaN and infinity reach the output through the scale.
    tl.store(to.scales + item, tl.where(tl.sum(pairs, 1) < float("inf"), scale, float("nan")))


@triton.jit(do_not_specialize=["count"])
def round_inputs(inputs, count, heads, to, L: tl.constexpr, N: tl.constexpr):
    """`count` is tokens by heads by groups."""
    follow_last_kernel()
    item = tl.minimum(tl.program_id(0) * N + tl.arange(0, N), count - 1)
    slot, group = item // to.groups, item % to.groups
    column, exists = columns_of(group, inputs.size, to.order)
    values = tl.load(head_at(inputs, slot // heads, slot % heads)[:, None] + column, exists, 0)
    store_rounded(values, slot, group, to, L, N)


@triton.jit(do_not_specialize=["count"])
def decode_rows(
    panels, ids, input_scale, order, output, count, rows, groups, L: tl.constexpr, N: tl.constexpr
):
    """`count` is ids times groups. An id outside the rows gives NaN: checking would stall."""
    follow_last_kernel()
    item = tl.minimum(tl.program_id(0).to(tl.int64) * N + tl.arange(0, N), count - 1)
    group, row = (item % groups).to(tl.int32), tl.load(ids + item // groups)
    exists, within = (row >= 0) & (row < rows), tl.arange(0, 64)[None, :]
    row = tl.where(exists, row, 0).to(tl.int32)
    block = block_at(panels, row // 16, group, groups, L)
    levels, part = levels_of(block, row, L, N).to(tl.float32), within // (64 // L.parts)
    scales = field_of(block[:, None], row[:, None], group[:, None], part, 0, L)
    values = levels * scales
    if L.minimum != 0:
        values += minimums_of(block[:, None], row[:, None], group[:, None], part, scales, L)
    if L.rotated:
        values = _rotate(values, N)
    stored = group[:, None] * 64 + within
    values = tl.where(exists[:, None], values * tl.load(input_scale + stored), float("nan"))
    column = stored
    if order is not None:
        column = tl.load(order + stored, stored < output.size, 0)
    tl.store(head_at(output, item // groups, 0)[:, None] + column, values, stored < output.size)
