"""One rank's share of each kind of op. A share is some of the outputs, and never part of a sum."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce, singledispatch
from operator import and_
from typing import Any

import torch

from ..kernels.structs import PANEL_ROWS
from ..ops import definitions as ops
from ..ops.operands import Attention, ExpertShare, Linear, Norm, Slice
from ..state.layout import ConvHistory
from .columns import ColumnMap, bits_of, even_share, head_share, runs_of, share_of

_CHANNELS_AT_ONCE = 128


@dataclass(frozen=True)
class Demand:
    """What the ops after this one will read, as one rank sees it."""

    columns: ColumnMap
    wanted: Sequence[int]  # by rank
    rank: int
    link: Any

    @property
    def ranks(self) -> int:
        return len(self.wanted)

    def of_columns(self, columns: Slice) -> int:
        return self.columns.within(self.wanted[self.rank], columns)

    def of_heads(self, heads: Slice) -> range:
        """From the first head that this rank wants to the last."""
        each = (Slice(heads.buffer, start, heads.size) for start in heads.starts)
        found = [index for index, head in enumerate(each) if self.of_columns(head)]
        return range(found[0], found[-1] + 1) if found else range(0)

    def rows(self, output: Slice) -> list[range]:
        """Whole panels: those that this rank reads, and its share of what all ranks read."""

        def panels(columns: int) -> int:
            found = 0
            for run in runs_of(columns):
                found |= bits_of(range(run.start // PANEL_ROWS, -(-run.stop // PANEL_ROWS)))
            return found

        common = self.columns.within(reduce(and_, self.wanted), output)
        shared = panels(common)
        if shared.bit_count() >= self.ranks:
            shared = share_of(shared, self.rank, self.ranks)
        return [
            range(run.start * PANEL_ROWS, min(run.stop * PANEL_ROWS, output.size))
            for run in runs_of(shared | panels(self.of_columns(output) & ~common))
        ]


def _some_columns(columns: Slice, run: range) -> Slice:
    return Slice(columns.buffer, columns.offset + run.start, len(run))


def _some_heads(heads: Any, chosen: range) -> Any:
    """Of a Slice or None. `chosen` is whole runs of its heads, or lies within one."""
    if heads is None:
        return None
    run = heads.run if chosen.start % heads.run == 0 else len(chosen)
    some = replace(heads, offset=heads.starts[chosen.start], count=len(chosen), run=run)
    if some.starts != heads.starts[chosen.start : chosen.stop]:
        raise ValueError("its heads lie in an order that cannot be split")
    return some


def _of_heads(tensor: Any, count: int, chosen: range) -> Any:
    """For None, or a tensor with equally many numbers for each of `count` heads."""
    return None if tensor is None else tensor.view(count, -1)[chosen.start : chosen.stop].flatten()


def _norm_of_heads(norm: Any, heads: Any, chosen: range) -> Any:
    if not isinstance(norm, Norm) or heads is None or norm.width <= heads.size:
        return norm
    weight, bias = (_of_heads(each, heads.count, chosen) for each in (norm.weight, norm.bias))
    return replace(norm, weight=weight, bias=bias)


def _rows_of(tensor: Any, rows: range) -> Any:
    return None if tensor is None else tensor[rows.start : rows.stop]


def some_rows(linear: Linear, rows: range) -> Linear:
    """They start a panel, and stay a view of the weight."""
    assert linear.weight is not None
    if len(rows) == linear.rows:
        return linear
    weight, bias = linear.weight.part(rows.start, len(rows)), _rows_of(linear.bias, rows)
    some = replace(linear, rows=len(rows), weight=weight, bias=bias)
    if linear.lora is None:
        return some
    down, up = linear.lora
    return replace(some, lora=(down, _rows_of(up, rows)), lora_peak=up.abs().max().item())


@singledispatch
def share(op: ops.Op, demand: Demand) -> list[ops.Op]:
    """The ops that this rank runs in place of `op`. What cannot be split runs on every rank."""
    return [op]


@share.register
def _project(op: ops.Project, demand: Demand) -> list[ops.Op]:
    if op.source.buffer == op.destination.buffer:
        return [op]
    shares: list[Any] = []
    outputs = op.destination.split(*(each.rows for each in op.weights))
    for linear, output in zip(op.weights, outputs, strict=True):
        for rows in demand.rows(output):
            weights, columns = (some_rows(linear, rows),), _some_columns(output, rows)
            before = shares[-1].destination if shares else None
            if before and before.offset + before.size == columns.offset:
                # In one op, neighbours normalize and round their input only once.
                weights = *shares.pop().weights, *weights  # type: ignore[assignment]
                columns = replace(before, size=before.size + columns.size)
            shares.append(replace(op, weights=weights, destination=columns))
    return shares


@share.register
def _float_project(op: ops.FloatProject, demand: Demand) -> list[ops.Op]:
    return [
        ops.FloatProject(
            op.source,
            _rows_of(op.weight, rows),
            _rows_of(op.bias, rows),
            _some_columns(op.destination, rows),
        )
        for rows in demand.rows(op.destination)
    ]


@share.register
def _project_heads(op: ops.ProjectHeads, demand: Demand) -> list[ops.Op]:
    _, heads = head_share(1, op.source.count, demand.rank, demand.ranks)
    rows = range(heads[0] * op.head_stride, heads[-1] * op.head_stride + op.destination.size)
    source, destination = (_some_heads(each, heads) for each in (op.source, op.destination))
    return [ops.ProjectHeads(source, some_rows(op.weight, rows), op.head_stride, destination)]


@share.register
def _normalize(op: ops.Normalize, demand: Demand) -> list[ops.Op]:
    if not (heads := demand.of_heads(op.destination)):
        return []
    source, destination = (_some_heads(each, heads) for each in (op.source, op.destination))
    norm = _norm_of_heads(op.norm, op.source, heads)
    return [ops.Normalize(source, norm, destination, op.accumulate)]


@share.register
def _rotate(op: ops.Rotate, demand: Demand) -> list[ops.Op]:
    if not (heads := demand.of_heads(op.heads)):
        return []
    norm = _norm_of_heads(op.norm, op.heads, heads)
    return [replace(op, heads=_some_heads(op.heads, heads), norm=norm)]


def _combined_columns(op: ops.Combine, runs: Sequence[range]) -> list[ops.Op]:
    wide = {name: s for name, s in vars(op).items() if isinstance(s, Slice) and s.size > 1}
    narrowed: list[Any] = [{name: _some_columns(wide[name], run) for name in wide} for run in runs]
    return [replace(op, **each) for each in narrowed]


@share.register
def _combine(op: ops.Combine, demand: Demand) -> list[ops.Op]:
    output = op.destination
    if any(each.count > output.count or each.size > output.size for each in op.slices()):
        return [op]  # a sum
    if output.count == 1:
        return _combined_columns(op, list(runs_of(demand.of_columns(output))))
    if not (heads := demand.of_heads(output)):
        return []
    many = {name: s for name, s in vars(op).items() if isinstance(s, Slice) and s.count > 1}
    return [replace(op, **{name: _some_heads(each, heads) for name, each in many.items()})]


def share_of_gating(op: ops.Combine, demand: Demand) -> list[ops.Op]:
    """An MLP's activation is computed before the exchange, which then has half as much to carry."""
    return _combined_columns(op, demand.rows(op.destination))


def _attention_share(whole: Attention, demand: Demand) -> tuple[Attention, range, range]:
    group_size = whole.heads // whole.kv_heads
    kv_heads, heads = head_share(whole.kv_heads, group_size, demand.rank, demand.ranks)
    store = whole.store._replace(spec=replace(whole.spec, kv_heads=len(kv_heads)))
    return replace(whole, store=store, heads=len(heads)), kv_heads, heads


@share.register
def _write_kv(op: ops.WriteKV, demand: Demand) -> list[ops.Op]:
    attention, kv_heads, heads = _attention_share(op.attention, demand)
    own = replace(
        op,
        queries=_some_heads(op.queries, heads),
        keys=_some_heads(op.keys, kv_heads),
        values=_some_heads(op.values, kv_heads),
        query_norm=_norm_of_heads(op.query_norm, op.queries, heads),
        key_norm=_norm_of_heads(op.key_norm, op.keys, kv_heads),
        attention=attention,
    )
    return [own]


@share.register
def _attend(op: ops.Attend, demand: Demand) -> list[ops.Op]:
    attention, _, heads = _attention_share(op.attention, demand)
    names = "queries", "value_queries", "destination"
    slices = {name: _some_heads(getattr(op, name), heads) for name in names}
    sinks = _of_heads(op.sinks, op.attention.heads, heads)
    return [replace(op, attention=attention, sinks=sinks, **slices)]


def _some_channels(sources: Sequence[Slice], channels: range) -> tuple[Slice, ...]:
    some, passed = [], 0
    for source in sources:
        own = range(source.width)[max(0, channels.start - passed) : max(0, channels.stop - passed)]
        passed += source.width
        if own and source.starts[-1] + source.size == source.offset + source.width:
            some.append(_some_columns(source, own).heads(math.gcd(len(own), _CHANNELS_AT_ONCE)))
        elif own:
            heads = range(own.start // source.size, own.stop // source.size)
            some.append(_some_heads(source, heads))
    return tuple(some)


@share.register
def _conv(op: ops.Conv, demand: Demand) -> list[ops.Op]:
    """Each run of channels has a history of its own. One that no op reads is kept for its state."""
    assert isinstance(history := op.store.spec, ConvHistory)
    return [
        replace(
            op,
            sources=_some_channels(op.sources, run),
            weight=_rows_of(op.weight, run),
            bias=_rows_of(op.bias, run),
            store=op.store._replace(spec=replace(history, channels=len(run))),
            destination=_some_columns(op.destination, run),
        )
        for run in runs_of(demand.of_columns(op.destination))
    ] or [op]


@share.register(ops.DeltaRule)
@share.register(ops.Scan)
def _recurrence(op: Any, demand: Demand) -> list[ops.Op]:
    count, groups = op.values.count, op.keys.count
    key_heads, heads = head_share(groups, count // groups, demand.rank, demand.ranks)
    own = {"store": op.store._replace(spec=replace(op.store.spec, heads=len(heads)))}
    for name, value in vars(op).items():
        if isinstance(value, Slice):
            own[name] = _some_heads(value, key_heads if name in ("queries", "keys") else heads)
        elif isinstance(value, torch.Tensor):
            own[name] = _of_heads(value, count, heads)
    return [replace(op, **own)]


@share.register
def _routed_experts(op: ops.RoutedExperts, demand: Demand) -> list[ops.Op]:
    """The op itself exchanges the experts' outputs, and every rank adds them up."""
    own = even_share(op.experts.count, demand.rank, demand.ranks)
    return [replace(op, share=ExpertShare(demand.link, own.start, own.stop))]
