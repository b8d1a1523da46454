"""Multiplies packed weights and rounded inputs. Every tile gives the CPU's bits.

A group's sum is an exact integer, so any number of groups can be summed side by side. Only the
float steps that add them to a row's total must keep their order.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .triton_kernels import (
    Layout,
    block_at,
    field_of,
    follow_last_kernel,
    head_at,
    levels_of,
    lines_of_codes,
    look_up_nibbles,
    minimums_of,
    permute_bytes,
    quad_of_levels,
)


class Tile(NamedTuple):
    """A program's share, as constants of a kernel."""

    tokens: int
    rows: int
    groups: int  # that it sums side by side
    stages: int  # of loads that are under way at once
    on_tensor_cores: bool
    prefetched: int  # groups


@triton.jit
def _dot_of_bytes(left, right, total):
    arguments = [left, right, total]
    return tl.inline_asm_elementwise(
        "dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", arguments, tl.int32, True, 1
    )


@triton.jit
def _prefetch(panels, first_row, rows, groups, L: tl.constexpr, T: tl.constexpr):
    """Asks for a tile's first blocks, which then arrive while the last kernel ends."""
    item = tl.arange(0, T.rows // 16 * T.prefetched)
    panel, group = first_row // 16 + item // T.prefetched, item % T.prefetched
    wanted = (panel * 16 < rows) & (group < groups)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=r,l,r",
        [block_at(panels, panel, group, groups, L), tl.where(wanted, L.block_bytes, 0)],
        tl.int32,
        False,
        1,
    )


@triton.jit
def _sums_by_quads(block, row, words, L: tl.constexpr, T: tl.constexpr):
    """For each part, the sums [groups, rows, 1] and those of the inputs alone."""
    sums, input_sums, first = (), (), block + L.header_bytes // 4 + row % 16
    for quad in tl.static_range(16):
        if quad % (16 // L.parts) == 0:
            total = tl.zeros((T.groups, T.rows), tl.int32)
            input_total = tl.zeros((T.groups, 1), tl.int32)
        if quad % L.step_quads == 0:
            lines = lines_of_codes(first + quad // L.step_quads * L.step_lines * 16, L)
        if L.is_table and L.bits > 2:
            # A line's nibbles alternate between two quads. Inputs are fewer to put in that order.
            if quad % 2 == 0:
                both = look_up_nibbles(lines[quad % L.step_quads // 2], L)
                even, odd = tl.load(words + quad), tl.load(words + quad + 1)
            levels, inputs = both[quad % 2], permute_bytes(even, odd, 0x5140 + 0x2222 * (quad % 2))
        else:
            levels, inputs = quad_of_levels(lines, quad % L.step_quads, L), tl.load(words + quad)
        total = _dot_of_bytes(levels, inputs, total)
        input_total = _dot_of_bytes(inputs, 0x01010101, input_total)
        if (quad + 1) % (16 // L.parts) == 0:
            sums, input_sums = sums + (total[:, :, None],), input_sums + (input_total[:, :, None],)
    return sums, input_sums


@triton.jit
def _sums_by_batch(block, row, at, L: tl.constexpr, T: tl.constexpr):
    N: tl.constexpr = T.groups * T.rows
    levels = tl.reshape(levels_of(block, row, L, N), (T.groups, T.rows, 64))
    within = tl.arange(0, 64)[None, :, None]
    inputs = tl.load(at[:, None, :] + within)
    sums, input_sums = (), ()
    for part in tl.static_range(L.parts):
        own = inputs
        if L.parts > 1:
            own = tl.where(within // (64 // L.parts) == part, inputs, 0).to(tl.int8)
        sums += (tl.dot(levels, own, out_dtype=tl.int32),)
        input_sums += (tl.sum(own.to(tl.int32), 1, keep_dims=True),)
    return sums, input_sums


@triton.jit
def _joined(terms, FIRST: tl.constexpr, STRIDE: tl.constexpr, T: tl.constexpr):
    """Every STRIDE-th of these [groups, rows, tokens], along new axes that follow the groups."""
    if len(terms) == STRIDE:
        whole = tl.broadcast_to(terms[FIRST], (T.groups, T.rows, T.tokens))
        joined = tl.permute(whole, (1, 2, 0))
    else:
        even = _joined(terms, FIRST, 2 * STRIDE, T)
        joined = tl.join(even, _joined(terms, FIRST + STRIDE, 2 * STRIDE, T))
    return joined


@triton.jit
def _totals_of_few(panels, panel, row, inputs, first_item, L: tl.constexpr, T: tl.constexpr):
    """A few tokens wait for memory, so many groups of a few rows are read at once."""
    N: tl.constexpr = T.rows * T.tokens
    totals = tl.zeros((N, 1, 1), tl.float32)
    for first in tl.range(0, inputs.groups, T.groups, num_stages=T.stages):
        wanted = first + tl.arange(0, T.groups)[:, None]
        group = tl.minimum(wanted, inputs.groups - 1)
        block, item = block_at(panels, panel[None, :], group, inputs.groups, L), first_item + group
        # Past the last group, a scale of zero leaves the totals as they are.
        input_scale = tl.load(inputs.scales + item, wanted < inputs.groups, 0)[:, None, :]
        scales = ()
        for part in tl.static_range(L.parts):
            scales += (field_of(block, row[None, :], group, part, 0, L),)
        if T.on_tensor_cores:
            flat = tl.arange(0, T.groups * T.rows)
            flat_group = tl.minimum(first + flat // T.rows, inputs.groups - 1)
            flat_block = block_at(panels, tl.min(panel), flat_group, inputs.groups, L)
            sums, input_sums = _sums_by_batch(flat_block, flat, inputs.integers + item * 64, L, T)
        else:
            words = inputs.integers.to(tl.pointer_type(tl.int32)) + item * 16
            sums, input_sums = _sums_by_quads(block, row[None, :], words, L, T)
        left, right = (), ()
        for part in tl.static_range(L.parts):
            left += (sums[part].to(tl.float32),)
            right += (scales[part][:, :, None] * input_scale,)
            if L.minimum != 0:
                minimums = minimums_of(block, row[None, :], group, part, scales[part], L)
                left += (minimums[:, :, None],)
                right += (input_scale * input_sums[part].to(tl.float32),)
        # Off the tensor cores, a dot is one chain of fused multiply-adds.
        left_row = tl.reshape(_joined(left, 0, 1, T), (N, 1, T.groups * len(left)))
        right_column = tl.reshape(_joined(right, 0, 1, T), (N, T.groups * len(left), 1))
        totals = tl.dot(left_row, right_column, totals, input_precision="ieee")
    return tl.reshape(totals, (T.rows, T.tokens))


@triton.jit
def _totals_of_many(panels, panel, row, inputs, first_item, L: tl.constexpr, T: tl.constexpr):
    """Group after group, on the int8 tensor cores."""
    totals, within = tl.zeros((T.rows, T.tokens), tl.float32), tl.arange(0, 64)[:, None]
    scales = _scales_of(panels, panel, row, 0, inputs.groups, L)
    for group in tl.range(inputs.groups, num_stages=T.stages):
        block = block_at(panels, panel, group, inputs.groups, L)
        next_scales = _scales_of(panels, panel, row, group + 1, inputs.groups, L)
        levels = levels_of(block, row, L, T.rows)
        integers = tl.load(inputs.integers + (first_item + group)[None, :] * 64 + within)
        # With fewer scales than threads, each thread would fetch all that it needs.
        twice = (first_item + group)[:, None] + tl.zeros((1, 2), tl.int32)
        input_scale, _ = tl.split(tl.load(inputs.scales + twice))
        for part in tl.static_range(L.parts):
            own = integers
            if L.parts > 1:
                own = tl.where(within // (64 // L.parts) == part, integers, 0).to(tl.int8)
            sums = tl.dot(levels, own, out_dtype=tl.int32).to(tl.float32)
            weight_scale = scales[part]
            totals = tl.fma(sums, weight_scale[:, None] * input_scale[None, :], totals)
            if L.minimum != 0:
                minimums = minimums_of(block, row, group, part, weight_scale, L)[:, None]
                input_totals = input_scale * tl.sum(own.to(tl.int32), 0).to(tl.float32)
                minimums, input_totals = tl.broadcast(minimums, input_totals[None, :])
                totals = tl.fma(minimums, input_totals, totals)
        scales = next_scales
    return totals


@triton.jit
def _scales_of(panels, panel, row, group, groups, L: tl.constexpr):
    group, scales = tl.minimum(group, groups - 1), ()
    for part in tl.static_range(L.parts):
        scales += (field_of(block_at(panels, panel, group, groups, L), row, group, part, 0, L),)
    return scales


@triton.jit
def _multiply_tile(
    panels, bias, rows, first_row, inputs, output, offset, lists, tokens, heads, slots_per_input,
    matrix_panels, bias_stride, ADDS: tl.constexpr, L: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0) * T.tokens
    index = first + tl.arange(0, T.tokens)
    if lists is None:
        matrix, count = tl.program_id(2), tokens
        if T.prefetched > 0:
            _prefetch(panels, first_row, rows, inputs.groups, L, T)
        follow_last_kernel()
    else:
        follow_last_kernel()
        listed = lists + tl.program_id(2) * (2 + tokens)
        matrix, count = tl.load(listed), tl.load(listed + 1)
    if first < count:
        if lists is None:
            slot = tl.minimum(index, count - 1) * heads + matrix
        else:
            slot = tl.load(listed + 2 + tl.minimum(index, count - 1))
        row = first_row + tl.arange(0, T.rows)
        # Past the end, the last panel is read again.
        panel = matrix * matrix_panels + tl.minimum(row // 16, (rows - 1) // 16)
        first_item = (slot // slots_per_input).to(tl.int64) * inputs.groups
        if T.groups > 1:
            totals = _totals_of_few(panels, panel, row, inputs, first_item[None, :], L, T)
        else:
            totals = _totals_of_many(panels, panel, row, inputs, first_item, L, T)
        if bias is not None:
            own_bias = bias + matrix * bias_stride + row
            totals += tl.load(own_bias, row < rows, 0)[:, None]
        to = head_at(output, slot // heads, slot % heads)[None, :] + (offset + row)[:, None]
        exists = (row < rows)[:, None] & (index < count)[None, :]
        if ADDS:
            totals += tl.load(to, exists, 0)
        tl.store(to, totals, exists)


@triton.jit(do_not_specialize=["tokens"])
def multiply(
    panels, biases, rows, inputs, output, lists, tokens, heads, slots_per_input, matrix_panels,
    bias_stride, ADDS: tl.constexpr, LAYOUTS: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """The first three are tuples, for weights whose outputs lie side by side.

    A slot is a token's head in `output`. Each head has its own matrix, unless `lists` has rows of a
    matrix, a count, and room for `tokens` slots, as experts need.
    """
    tile, offset = tl.program_id(1), 0
    for index in tl.static_range(len(panels)):
        tiles = tl.cdiv(rows[index], T.rows)
        if (tile >= 0) & (tile < tiles):
            _multiply_tile(
                panels[index], biases[index], rows[index], tile * T.rows, inputs, output, offset,
                lists, tokens, heads, slots_per_input, matrix_panels, bias_stride,
                ADDS, Layout(*LAYOUTS[index]), T,
            )  # fmt: skip
        tile, offset = tile - tiles, offset + rows[index]
