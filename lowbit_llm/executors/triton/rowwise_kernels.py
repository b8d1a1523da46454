"""Kernels in which each token is by itself. The first axis of every grid counts tokens."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...devices.triton_kernels import (
    ROUNDER,
    columns_of,
    follow_last_kernel,
    head_at,
    store_rounded,
)


class Normalization(NamedTuple):
    """A Norm, as an argument of a kernel. By default it changes nothing."""

    epsilon: float | None = None
    centers: bool | None = None  # True or None, because None is a constant to the compiler
    weight: Any = None
    weight_offset: float = 0.0
    bias: Any = None
    head_stride: int = 0  # of the weight and the bias


@triton.jit
def _constant(like, value):
    return tl.full(like.shape, value, tl.float32)


@triton.jit
def exponential(x):
    """The CPU's, step by step, so that an expert has the same bits wherever it runs."""
    bounded = tl.where(x < -60, -60.0, tl.where(x > 87, 87.0, x))
    shifted = tl.fma(bounded, _constant(x, 1.44269504), _constant(x, ROUNDER))
    rest = tl.fma(shifted - ROUNDER, _constant(x, -0.693145752), bounded)
    rest = tl.fma(shifted - ROUNDER, _constant(x, -1.42860682e-6), rest)
    series = tl.fma(_constant(x, 1 / 720), rest, _constant(x, 1 / 120))
    series = tl.fma(tl.fma(series, rest, _constant(x, 1 / 24)), rest, _constant(x, 1 / 6))
    series = tl.fma(tl.fma(series, rest, _constant(x, 0.5)), rest, _constant(x, 1.0))
    power = (shifted.to(tl.int32, bitcast=True) + 127 << 23).to(tl.float32, bitcast=True)
    return tl.where(x < -60, 0.0, tl.fma(series, rest, _constant(x, 1.0)) * power)


@triton.jit
def softplus(x):
    power = tl.exp(tl.where(x > 20, 20.0, x))
    # The quotient undoes the rounding of the sum.
    summed = 1 + power
    small = tl.where(summed == 1, power, tl.log(summed) * power / tl.maximum(summed - 1, 1e-30))
    return tl.where(x > 20, x, small)


@triton.jit
def tanh(x):
    # Near zero the quotient cancels, so a series takes over.
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.04, series, 1 - tl.div_rn(2.0, exponential(x + x) + 1))


@triton.jit
def _clamp(x, bound):
    """NaN passes through."""
    return tl.where(x < -bound, -bound, tl.where(x > bound, bound, x))


@triton.jit
def gated(gate, up, ACTIVATION: tl.constexpr):
    """activation(gate) * up"""
    if ACTIVATION == "SILU":
        gate = tl.div_rn(gate, 1 + exponential(-gate))
    elif ACTIVATION == "GELU_TANH":
        argument = gate * (1.59576912 + 0.0713548163 * (gate * gate))
        gate = tl.div_rn(gate, 1 + exponential(-argument))
    elif ACTIVATION == "CLAMPED_SWISH":
        gate, up = tl.where(gate > 7, 7.0, gate), _clamp(up, 7.0) + 1
        gate = tl.div_rn(gate, 1 + exponential(-1.702 * gate))
    elif ACTIVATION == "SIGMOID":
        gate = tl.div_rn(1.0, 1 + exponential(-gate))
    elif ACTIVATION == "SIGMOID_OF_ROOT":
        root = tl.sqrt_rn(tl.maximum(tl.abs(gate), 1e-6))
        gate = tl.sigmoid(tl.where(gate < 0, -root, tl.where(gate > 0, root, gate)))
    elif ACTIVATION == "GELU":
        gate = 0.5 * gate * (1 + tl.erf(gate * 0.70710678))
    elif ACTIVATION == "RELU":
        gate = tl.where(gate < 0, 0.0, gate)
    elif ACTIVATION == "RELU_SQUARED":
        gate = tl.where(gate < 0, 0.0, gate) * gate
    elif ACTIVATION == "SOFTPLUS":
        gate = softplus(gate)
    elif ACTIVATION == "TANH":
        gate = tanh(gate)
    elif ACTIVATION == "CLAMP":
        gate = _clamp(gate, 1.0)
    else:
        tl.static_assert(ACTIVATION == "IDENTITY", "this activation has no kernel")
    return gate * up


@triton.jit
def _put(to, values, exists, ADDS: tl.constexpr):
    if ADDS:
        values += tl.load(to, exists, 0)
    tl.debug_barrier()  # the output may be an input, which other warps may still be reading
    tl.store(to, values, exists)


@triton.jit
def combine(
    source, gate, output, factor, source_rows, gate_scale, scale, heads, summed_heads, size,
    ACTIVATION: tl.constexpr, ADDS: tl.constexpr, SOURCE_STEP: tl.constexpr,
    GATE_STEP: tl.constexpr, SUMS_COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """As the op. A step of 0 lets one column stand for all. `source_rows` renumbers the tokens."""
    follow_last_kernel()
    token, column = tl.program_id(0), tl.arange(0, BLOCK)
    if SUMS_COLUMNS:
        head = tl.program_id(1) + column * 0
    else:
        flat = tl.program_id(1) * BLOCK + column
        head, column = flat // size, flat % size
    exists, total = (head < heads) & (column < size), tl.zeros((BLOCK,), tl.float32)
    source_token = token
    if source_rows is not None:
        source_token = tl.load(source_rows + token)
    if factor is not None:
        scale *= tl.load(factor)
    for summed in range(summed_heads):
        values = tl.full((BLOCK,), 1, tl.float32)
        if source is not None:
            at = head_at(source, source_token, head + summed) + column * SOURCE_STEP
            values = tl.load(at, exists, 0)
        if gate is not None:
            gates = tl.load(head_at(gate, token, head + summed) + column * GATE_STEP, exists, 0)
            values = gated(gates * gate_scale, values, ACTIVATION)
        total += values * scale
    if SUMS_COLUMNS:
        _put(
            head_at(output, token, head),
            tl.sum(tl.where(exists, total, 0)) + tl.zeros_like(total),
            column == 0,
            ADDS,
        )
    else:
        _put(head_at(output, token, head) + column, total, exists, ADDS)


@triton.jit
def _moments(starts, column, exists, size, norm):
    """The mean, and the inverse of the deviation, of each row of `starts` [heads, 1]."""
    mean, inverse = tl.zeros(starts.shape, tl.float32), tl.full(starts.shape, 1, tl.float32)
    if norm.epsilon is not None:
        values = tl.load(starts + column, exists, 0)
        if norm.centers is not None:
            mean = tl.sum(values, 1, keep_dims=True) / size
            values = tl.where(exists, values - mean, 0)
        variance = tl.sum(values * values, 1, keep_dims=True) / size
        inverse = tl.div_rn(1.0, tl.sqrt_rn(variance + norm.epsilon))
    return mean, inverse


@triton.jit
def _normalized(starts, head, column, exists, mean, inverse, norm):
    values = (tl.load(starts + column, exists, 0) - mean) * inverse
    own = head * norm.head_stride + column
    if norm.weight is not None:
        values *= tl.load(norm.weight + own, exists, 0) + norm.weight_offset
    if norm.bias is not None:
        values += tl.load(norm.bias + own, exists, 0)
    return values


@triton.jit
def normalize_heads(
    source, output, token, head, heads, norm, angles,
    PAIRING: tl.constexpr, ADDS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """Of `head` [heads, 1]. It turns their first columns by any `angles`, and returns them too."""
    column, starts = tl.arange(0, SIZE)[None, :], head_at(source, token, head)
    exists = (head < heads) & (column < source.size)
    mean, inverse = _moments(starts, column, exists, source.size, norm)
    values = _normalized(starts, head, column, exists, mean, inverse, norm)
    if angles is not None:
        half, turns = angles.size // 2, exists & (column < angles.size)
        if PAIRING == "ADJACENT":
            pair, is_second = column // 2, column % 2 == 1
        else:
            pair, is_second = column % half, column >= half
        if PAIRING == "HALVES":
            left, right = pair, pair + half
        else:
            left, right = 2 * pair, 2 * pair + 1
        first = _normalized(starts, head, left, turns, mean, inverse, norm)
        second = _normalized(starts, head, right, turns, mean, inverse, norm)
        cos = tl.load(head_at(angles, token, 0) + pair, column < angles.size, 0)
        sin = tl.load(head_at(angles, token, 0) + half + pair, column < angles.size, 0)
        turned = tl.where(is_second, second * cos + first * sin, first * cos - second * sin)
        values = tl.where(turns, turned, values)
    _put(head_at(output, token, head) + column, values, exists, ADDS)
    return values


@triton.jit
def normalize(
    source, output, angles, norm, heads,
    PAIRING: tl.constexpr, ADDS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    follow_last_kernel()
    token, head = tl.program_id(0), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    normalize_heads(source, output, token, head, heads, norm, angles, PAIRING, ADDS, SIZE)


@triton.jit
def round_normalized(source, norm, to, L: tl.constexpr, N: tl.constexpr, SIZE: tl.constexpr):
    """N groups of a token's inputs. Each program works out the whole row's moments for itself."""
    follow_last_kernel()
    token, every = tl.program_id(0), tl.arange(0, SIZE)[None, :]
    start = head_at(source, token, tl.zeros((1, 1), tl.int32))
    mean, inverse = _moments(start, every, every < source.size, source.size, norm)
    group = tl.minimum(tl.program_id(1) * N + tl.arange(0, N), to.groups - 1)
    column, exists = columns_of(group, source.size, to.order)
    values = _normalized(start, 0, column, exists, tl.sum(mean), tl.sum(inverse), norm)
    store_rounded(tl.where(exists, values, 0), token, group, to, L, N)


@triton.jit(do_not_specialize=["count"])
def round_gated(
    gate, up, count, heads, to, ACTIVATION: tl.constexpr, L: tl.constexpr, N: tl.constexpr
):
    """As round_inputs, of activation(gate) * up."""
    follow_last_kernel()
    item = tl.minimum(tl.program_id(0) * N + tl.arange(0, N), count - 1)
    slot, group = item // to.groups, item % to.groups
    column, exists = columns_of(group, gate.size, to.order)
    gates = tl.load(head_at(gate, slot // heads, slot % heads)[:, None] + column, exists, 0)
    ups = tl.full((N, 64), 1, tl.float32)
    if up is not None:
        ups = tl.load(head_at(up, slot // heads, slot % heads)[:, None] + column, exists, 0)
    store_rounded(tl.where(exists, gated(gates, ups, ACTIVATION), 0), slot, group, to, L, N)


@triton.jit
def multiply_floats(
    source, weight, bias, output, ADDS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """For small weights, such as a router's or an adapter's."""
    follow_last_kernel()
    token, row = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    products, exists = tl.zeros((ROWS, COLUMNS), tl.float32), row < output.size
    for first in range(0, source.size, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        inputs = tl.load(head_at(source, token, 0) + column, column < source.size, 0)
        at = row.to(tl.int64)[:, None] * source.size + column
        products += inputs * tl.load(weight + at, exists[:, None] & (column < source.size), 0)
    totals = tl.sum(products, 1)
    if bias is not None:
        totals += tl.load(bias + row, exists, 0)
    _put(head_at(output, token, 0) + row, totals, exists, ADDS)
