"""Turns each op into launches. They depend only on a frame's sizes, so a graph can hold them."""

from dataclasses import replace
from functools import singledispatch
from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

from ...devices.triton_backend import (
    ITEMS,
    constants,
    decode_rows,
    launch,
    layout_of,
    multiply,
    plain,
    room_for_inputs,
    round_rows,
)
from ...devices.triton_kernels import Heads, Rounded
from ...formats import PackedWeight
from ...kernels.experts import padded_rows
from ...kernels.structs import PAGE_TOKENS, STATE_COLUMNS, Activation, NormKind, Pairing
from ...ops import definitions as ops
from ...ops.operands import Attention, Linear, Norm, Slice
from ..frame import Rows, angles_buffer
from . import (
    attention_kernels,
    indexer_kernels,
    recurrent_kernels,
    routing_kernels,
    rowwise_kernels,
)
from .rowwise_kernels import Normalization
from .tables import TritonFrame

# Each query's keys are summed in so many parts side by side, which fills a GPU with a single token.
LANES = 16
MOST_TOKENS_BY_LANE = 64
_BLOCK = 1024  # elements that a program takes at a time


class Columns(NamedTuple):
    """A Slice, with the rows that it is of."""

    rows: torch.Tensor
    part: Slice

    @classmethod
    def of(cls, rows: Rows, part: Slice) -> "Columns":
        return cls(rows.buffers[part.buffer], part)

    @classmethod
    def new(cls, rows: Rows, size: int, count: int = 1) -> "Columns":
        return cls(rows.empty(rows.count, count * size), Slice(0, 0, count * size).heads(size))

    def narrow(self, offset: int, size: int) -> "Columns":
        """These columns of each head."""
        return Columns(self.rows, replace(self.part, offset=self.part.offset + offset, size=size))

    @property
    def heads(self) -> Heads:
        """A single head stands for any."""
        part, start = self.part, self.rows[:, self.part.offset :]
        return Heads(start, start.stride(0), part.size, part.run, part.stride * (part.count > 1))


def _heads(rows: Rows, part: Slice | None) -> Heads | None:
    return Columns.of(rows, part).heads if part else None


@singledispatch
def launch_op(op: ops.Op, frame: TritonFrame, rows: Rows) -> None:
    raise NotImplementedError(f"{type(op).__name__} has no kernel")


def has_kernel(op: ops.Op) -> bool:
    """Only the CPU has packed pages."""
    is_packed = isinstance(op, ops.WriteKV | ops.Attend) and op.attention.packed_bits
    return type(op) in launch_op.registry and not is_packed


def _combine(
    source: Columns | None,
    gate: Columns | None,
    output: Columns,
    accumulate: bool = False,
    activation: Activation = Activation.IDENTITY,
    gate_scale: float = 1.0,
    scale: float = 1.0,
    factor: torch.Tensor | None = None,
    source_rows: torch.Tensor | None = None,
) -> None:
    parts, heads = [each.part for each in (source, gate, output) if each], output.part.count
    size, sums_columns = (
        max(part.size for part in parts),
        any(part.size > output.part.size for part in parts),
    )
    block = next_power_of_2(size if sums_columns else min(heads * size, _BLOCK))
    launch(
        rowwise_kernels.combine,
        (len(output.rows), heads if sums_columns else cdiv(heads * size, block)),
        *(source and source.heads, gate and gate.heads, output.heads, factor, source_rows),
        *(float(gate_scale), float(scale), heads, max(part.count for part in parts) // heads, size),
        *(Activation(activation).name, accumulate),
        *(int(each is not None and each.part.size > 1) for each in (source, gate)),
        *(sums_columns, block),
    )


def _normalization(norm: Norm | None, size: int) -> Normalization:
    if norm is None:
        return Normalization()
    centers, head_stride = norm.kind == NormKind.LAYER or None, size * (norm.width > size)
    offset = float(norm.weight_offset)
    return Normalization(float(norm.epsilon), centers, norm.weight, offset, norm.bias, head_stride)


def _heads_per_program(heads: Slice) -> int:
    return min(next_power_of_2(heads.count), cdiv(_BLOCK, next_power_of_2(heads.size)))  # type: ignore[no-any-return]


def _normalize(
    source: Columns,
    norm: Norm | None,
    output: Columns,
    accumulate: bool = False,
    angles: Heads | None = None,
    pairing: Pairing = Pairing.HALVES,
) -> None:
    size, count, heads = source.part.size, source.part.count, _heads_per_program(source.part)
    launch(
        *(rowwise_kernels.normalize, (len(output.rows), cdiv(count, heads))),
        *(source.heads, output.heads, angles, _normalization(norm, size), count),
        *(Pairing(pairing).name, accumulate, heads, next_power_of_2(size)),
        num_warps=8 if size > 2048 else 4,
    )


def _multiply_floats(
    source: Heads, weight: torch.Tensor, bias: torch.Tensor | None, output: Heads, adds: bool
) -> None:
    columns = min(next_power_of_2(source.size), _BLOCK)
    block = min(next_power_of_2(output.size), 4 * _BLOCK // columns)
    grid = len(output.start), cdiv(output.size, block)
    launch(
        rowwise_kernels.multiply_floats, grid, source, weight, bias, output, adds, block, columns
    )


def _packed(linear: Linear) -> PackedWeight:
    assert linear.weight is not None
    return linear.weight


def _rounds_alike(weight: PackedWeight, other: PackedWeight) -> bool:
    """It waits for the device only the first time, which is before any graph is captured."""

    def settings(each: PackedWeight) -> tuple[object, ...]:
        format = each.format
        return format.rotated, format.level_bound, format.headroom, each.input_order is None

    # The entry holds the other's scales, so that no later tensor gets their id.
    if (key := ("rounds as", id(other.input_scale))) not in weight.derived:
        alike = settings(weight) == settings(other) and weight.input_order is None
        weight.derived[key] = (
            alike and weight.input_scale.equal(other.input_scale),
            other.input_scale,
        )
    return weight.derived[key][0]  # type: ignore[no-any-return]


def _round(weight: PackedWeight, source: Columns, norm: Norm | None) -> Rounded:
    tokens, size = len(source.rows), source.part.size
    if norm is None:
        return round_rows(weight, source.heads, tokens, source.part.count)
    rounded = room_for_inputs(weight, tokens)
    launch(
        *(rowwise_kernels.round_normalized, (tokens, cdiv(weight.groups, ITEMS))),
        *(source.heads, _normalization(norm, size), rounded),
        *(layout_of(weight), ITEMS, next_power_of_2(size)),
    )
    return rounded


def _round_gated(weight: PackedWeight, wide: Columns, activation: Activation) -> Rounded:
    """Each head has its gate's columns and then any of its up's."""
    width, heads = weight.columns, wide.part.count
    rounded = room_for_inputs(weight, len(wide.rows), heads)
    up = wide.narrow(width, width).heads if wide.part.size > width else None
    launch(
        *(rowwise_kernels.round_gated, (cdiv(rounded.scales.numel(), ITEMS),)),
        *(wide.narrow(0, width).heads, up, rounded.scales.numel(), heads, rounded),
        *(Activation(activation).name, layout_of(weight), ITEMS),
    )
    return rounded


def _project(
    rows: Rows,
    source: Columns,
    norm: Norm | None,
    linears: tuple[Linear, ...],
    output: Columns,
    accumulate: bool,
) -> None:
    runs, offset, adapted = list[list[Linear]](), 0, []
    if norm is not None and any(linear.lora for linear in linears):
        _normalize(source, norm, source := Columns.new(rows, source.part.size))
        norm = None
    for linear in linears:
        if not runs or not _rounds_alike(_packed(linear), _packed(runs[-1][-1])):
            runs.append([])
        runs[-1].append(linear)
        if linear.lora is not None:
            reduced = plain(rows.empty(rows.count, len(linear.lora[0])))
            _multiply_floats(source.heads, linear.lora[0], None, reduced, False)
            adapted.append((reduced, linear.lora[1], output.narrow(offset, linear.rows).heads))
        offset += linear.rows
    # The output may be the source, so all of that is read first.
    offset, inputs = 0, [_round(_packed(run[0]), source, norm) for run in runs]
    for run, rounded in zip(runs, inputs, strict=True):
        own = output.narrow(offset, sum(linear.rows for linear in run)).heads
        multiply([*map(_packed, run)], [linear.bias for linear in run], rounded, own, accumulate)
        offset += own.size
    for reduced, up, own in adapted:
        _multiply_floats(reduced, up, None, own, True)


@launch_op.register
def _embed(op: ops.Embed, frame: TritonFrame, rows: Rows) -> None:
    output = Columns.of(rows, op.destination)
    decode_rows(_packed(op.table), frame.tokens[rows].source[: rows.count], output.heads)
    if op.scale is not None:
        _combine(output, None, output, factor=op.scale)


@launch_op.register
def _project_op(op: ops.Project, frame: TritonFrame, rows: Rows) -> None:
    source, output = Columns.of(rows, op.source), Columns.of(rows, op.destination)
    _project(rows, source, op.norm, op.weights, output, op.accumulate)


@launch_op.register
def _project_heads(op: ops.ProjectHeads, frame: TritonFrame, rows: Rows) -> None:
    weight, heads = _packed(op.weight), op.source.count
    rounded = _round(weight, Columns.of(rows, op.source), None)
    output = Columns.of(rows, op.destination).heads
    multiply([weight], [op.weight.bias], rounded, output, False, heads, op.head_stride)


@launch_op.register
def _float_project(op: ops.FloatProject, frame: TritonFrame, rows: Rows) -> None:
    source, output = Columns.of(rows, op.source), Columns.of(rows, op.destination)
    _multiply_floats(source.heads, op.weight, op.bias, output.heads, False)


@launch_op.register
def _gated_mlp(op: ops.GatedMlp, frame: TritonFrame, rows: Rows) -> None:
    width, down, output = op.down.columns, _packed(op.down), Columns.of(rows, op.destination)
    wide = Columns.new(rows, 2 * width)
    _project(rows, Columns.of(rows, op.source), op.norm, op.gate_up, wide, False)
    if op.down.lora is None:
        rounded = _round_gated(down, wide, op.activation)
        multiply([down], [op.down.bias], rounded, output.heads, op.accumulate)
    else:
        gate = wide.narrow(0, width)
        _combine(wide.narrow(width, width), gate, gate, activation=op.activation)
        _project(rows, gate, None, (op.down,), output, op.accumulate)


@launch_op.register
def _normalize_op(op: ops.Normalize, frame: TritonFrame, rows: Rows) -> None:
    _normalize(
        Columns.of(rows, op.source), op.norm, Columns.of(rows, op.destination), op.accumulate
    )


@launch_op.register
def _combine_op(op: ops.Combine, frame: TritonFrame, rows: Rows) -> None:
    source, gate = (Columns.of(rows, part) if part else None for part in (op.source, op.gate))
    settings = op.accumulate, op.activation, op.gate_scale, op.scale, op.factor
    _combine(source, gate, Columns.of(rows, op.destination), *settings)


def _whole(rows: Rows, buffer: int) -> Columns:
    return Columns.of(rows, Slice(buffer, 0, rows.buffers[buffer].shape[1]))


@launch_op.register
def _angles(op: ops.Angles, frame: TritonFrame, rows: Rows) -> None:
    _combine(_whole(rows, angles_buffer(op.rotary_table)), None, Columns.of(rows, op.destination))


@launch_op.register
def _rotate(op: ops.Rotate, frame: TritonFrame, rows: Rows) -> None:
    heads = Columns.of(rows, op.heads)
    _normalize(heads, op.norm, heads, False, _heads(rows, op.angles), op.pairing)


@launch_op.register
def _select(op: ops.Select, frame: TritonFrame, rows: Rows) -> None:
    sources = frame.tokens[frame.last].source
    for buffer in rows.buffers if frame.last.count else ():
        if buffer < op.buffers:
            _combine(_whole(rows, buffer), None, _whole(frame.last, buffer), source_rows=sources)


def _cache_of(attention: Attention) -> attention_kernels.Cache:
    sizes, int8 = (attention.head_size, attention.value_size), attention.int8_cache
    column_bytes = PAGE_TOKENS * (1 if int8 else 2)
    end, (keys, values) = column_bytes * sum(sizes), map(next_power_of_2, sizes)
    return attention_kernels.Cache(
        *(*sizes, keys, values, int8, attention.keys_by_token),
        *(column_bytes * sizes[0], end, end + 8 * PAGE_TOKENS * int8),
    )


@launch_op.register
def _write_kv(op: ops.WriteKV, frame: TritonFrame, rows: Rows) -> None:
    angles = _whole(rows, angles_buffer(op.rotary_table)).heads if op.rotary_table >= 0 else None
    attention, size = op.attention, op.keys.size
    queries = op.queries if op.query_norm or angles else None
    heads = _heads_per_program(queries or op.keys)
    launch(
        attention_kernels.write_cache,
        (rows.count, attention.kv_heads + (cdiv(attention.heads, heads) if queries else 0)),
        *(_heads(rows, part) for part in (queries, op.keys, op.values)),
        *(_normalization(op.query_norm, size), _normalization(op.key_norm, size), angles),
        *(frame.tokens[rows], frame.sequences, attention.pool),
        *(attention.cache_layer * attention.kv_heads, attention.heads, attention.kv_heads),
        *(Pairing(op.pairing).name, heads, constants(_cache_of(attention))),
    )


@launch_op.register
def _attend(op: ops.Attend, frame: TritonFrame, rows: Rows) -> None:
    attention, tokens, cache = op.attention, frame.tokens[rows], _cache_of(op.attention)
    group, widest = (
        attention.heads // attention.kv_heads,
        max(cache.key_width, cache.value_width, 128),
    )
    side = 8192 // widest  # of a tile of scores, such that queries and keys fit in shared memory
    heads, outputs = min(next_power_of_2(group), side), next_power_of_2(op.destination.size)
    # Tokens that have chosen their own keys cannot share a tile.
    shape = (max(heads, 16), heads, 1) if op.chosen else (side, heads, side // heads)
    merges, output = rows.count > MOST_TOKENS_BY_LANE, _heads(rows, op.destination)
    tile = constants(attention_kernels.Tile(*shape, side, outputs, LANES, merges))
    sums, weights = (
        None if merges else rows.empty(rows.count, attention.heads, LANES, size)
        for size in (outputs, 2)
    )
    launch(
        attention_kernels.attend,
        (rows.count, attention.kv_heads * cdiv(group, heads), 1 if merges else LANES),
        *(_heads(rows, part) for part in (op.queries, op.value_queries, op.chosen)),
        *(tokens, tokens.ahead_in_window if attention.window else tokens.ahead),
        *(tokens.behind if attention.sees_whole_span else None, frame.sequences),
        *(sums, weights, op.sinks, output),
        *(attention.pool, attention.cache_layer * attention.kv_heads),
        *(attention.heads, group, attention.window or None, op.chosen_run),
        *(float(attention.scale), float(attention.soft_cap) or None),
        *(bool(attention.is_chunked and attention.window), constants(cache), tile),
        num_stages=2,
    )
    if not merges:
        launch(
            *(attention_kernels.merge_lanes, (rows.count, attention.heads)),
            *(sums, weights, op.sinks, tokens, output, attention.heads, tile),
        )


@launch_op.register
def _choose_keys(op: ops.ChooseKeys, frame: TritonFrame, rows: Rows) -> None:
    tokens, size, heads = frame.tokens[rows], next_power_of_2(op.keys.size), op.queries.count
    most_runs = frame.longest // op.run + 1
    scores = rows.empty(rows.count, most_runs, dtype=torch.int32)
    launch(
        *(indexer_kernels.write_key, (rows.count,), _heads(rows, op.keys), tokens, frame.sequences),
        *(op.pool, op.cache_layer, op.run, op.slots, size),
    )
    launch(
        *(indexer_kernels.score_runs, (rows.count, LANES)),
        *(_heads(rows, op.queries), _heads(rows, op.head_weights), tokens, frame.sequences, scores),
        *(op.pool, op.cache_layer, most_runs, heads, op.run),
        *(op.slots, size, max(16, next_power_of_2(heads))),
    )
    launch(
        *(indexer_kernels.choose_runs, (rows.count,), scores, tokens, _heads(rows, op.destination)),
        *(most_runs, op.run, 4 * _BLOCK),
        num_warps=8,
    )


@launch_op.register
def _conv(op: ops.Conv, frame: TritonFrame, rows: Rows) -> None:
    first, channels = 0, 64
    for source in op.sources:
        output = Columns.of(rows, op.destination).narrow(first, source.width).heads
        launch(
            *(recurrent_kernels.convolve, (frame.sequence_count, cdiv(source.width, channels))),
            *(
                _heads(rows, source),
                op.weight[first:],
                None if op.bias is None else op.bias[first:],
            ),
            *(output, frame.sequences, op.store.state_at + first, op.store.log_at + first),
            *(source.width, op.destination.size, op.dilation),
            *(op.taps, Activation(op.activation).name, 8, channels),
        )
        first += source.width


@launch_op.register(ops.DeltaRule)
@launch_op.register(ops.Scan)
def _recur(op: ops.DeltaRule | ops.Scan, frame: TritonFrame, rows: Rows) -> None:
    scan, beta = (op, None) if isinstance(op, ops.Scan) else (None, op.beta)
    launch(
        recurrent_kernels.recur,
        (frame.sequence_count, op.values.count, op.values.size // STATE_COLUMNS),
        *(_heads(rows, part) for part in (op.queries, op.keys, op.values, beta, op.time_step)),
        *(op.log_rate, op.time_step_bias, scan and scan.skip, _heads(rows, op.destination)),
        *(frame.sequences, op.store.state_at, op.store.log_at, op.values.count // op.keys.count),
        *(op.keys.size**-0.5, scan and float(scan.least_step), scan and float(scan.most_step)),
        next_power_of_2(op.keys.size),
        num_warps=2,
    )


@launch_op.register
def _route(op: ops.Route, frame: TritonFrame, rows: Rows) -> None:
    groups = op.groups if op.chosen_groups < op.groups else 1
    launch(
        *(routing_kernels.route, (rows.count,), _heads(rows, op.scores), _heads(rows, op.routing)),
        *(op.bias, op.expert_scales, groups, op.chosen_groups, float(op.epsilon), float(op.scale)),
        *(op.is_sigmoid, op.renormalize, op.best_of_group),
        *map(next_power_of_2, (groups, op.scores.size // groups, op.routing.size // 2)),
        num_warps=1,
    )


def _shares(op: ops.RoutedExperts | ops.ExpertSlots, rows: Rows) -> Columns:
    return Columns.of(rows, replace(op.routing, size=op.experts.per_token).heads(1))


def _fill_slots(
    op: ops.RoutedExperts | ops.ExpertSlots, frame: TritonFrame, rows: Rows, outputs: Columns
) -> None:
    experts, per_token, slots = op.experts, op.experts.per_token, rows.count * op.experts.per_token
    lists = rows.empty(min(slots, experts.count), 2 + rows.count, dtype=torch.int32)
    launch(
        *(routing_kernels.list_slots, (len(lists),), _heads(rows, op.routing)),
        *(frame.tokens[rows].sequence, lists, rows.count, slots < experts.count, _BLOCK // 2),
    )

    def through(stack: Linear, inputs: Rounded, output: Columns) -> None:
        weight, stride = _packed(stack), padded_rows(output.part.size)
        multiply([weight], [stack.bias], inputs, output.heads, False, per_token, stride, lists)

    source, wide = Columns.of(rows, op.source), Columns.new(rows, experts.wide_rows, per_token)
    if experts.scales_input:
        scaled = Columns.new(rows, experts.hidden_size, per_token)
        _combine(source, _shares(op, rows), source := scaled)
    through(experts.gate_up, _round(_packed(experts.gate_up), source, None), wide)
    through(experts.down, _round_gated(_packed(experts.down), wide, experts.activation), outputs)


@launch_op.register
def _expert_slots(op: ops.ExpertSlots, frame: TritonFrame, rows: Rows) -> None:
    _fill_slots(op, frame, rows, Columns.of(rows, op.destination))


@launch_op.register
def _routed_experts(op: ops.RoutedExperts, frame: TritonFrame, rows: Rows) -> None:
    outputs = Columns.new(rows, op.experts.hidden_size, op.experts.per_token)
    _fill_slots(op, frame, rows, outputs)
    shares = None if op.experts.scales_input else _shares(op, rows)
    _combine(outputs, shares, Columns.of(rows, op.destination), op.accumulate)
