"""Turns a list of ops into one rank's list, with a Gather wherever a rank lacks what it reads.

Every rank keeps buffers of the full width, in which only some columns are valid. A pass from the
last op to the first finds what each rank will read, and so what it should compute. A pass from the
first to the last follows what each rank has. All ranks make both passes for all ranks.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..kernels.structs import HIDDEN_BUFFER, OUTPUT_BUFFER, SIDE_BUFFER
from ..ops import definitions as ops
from ..ops.operands import Part, Slice
from ..state.layout import KVPlace, Layout, RecurrentPlace
from .columns import ColumnMap
from .op_shares import Demand, share, share_of_gating

Sharer = Callable[[Any, Demand], list[ops.Op]]


class _Stage(NamedTuple):
    """An op as the ranks run it. The sets of columns are by rank."""

    whole: ops.Op
    shares: list[list[ops.Op]]
    reads: list[int]
    wanted: list[int]  # by this op or a later one, of the values from before this op


def _written(op: Any) -> list[Slice]:
    if isinstance(op, ops.Route):
        return [op.scores, op.routing]
    if isinstance(op, ops.Rotate):
        return [op.heads]
    return [op.destination] if hasattr(op, "destination") else op.slices()  # type: ignore[no-any-return]


def _read(op: Any) -> list[Slice]:
    slices = op.slices()
    if isinstance(op, ops.Route):
        slices.remove(op.routing)
    elif hasattr(op, "destination") and not getattr(op, "accumulate", False):
        slices.remove(op.destination)
    return slices  # type: ignore[no-any-return]


def _with_sharers(whole: Sequence[ops.Op]) -> Iterator[tuple[ops.Op, Sharer]]:
    """An MLP needs an exchange in its middle, so it becomes three ops, which give the same bits."""
    spare = max([SIDE_BUFFER, *(each.buffer for op in whole for each in op.slices())]) + 1
    for op in whole:
        if not isinstance(op, ops.GatedMlp):
            yield op, share
            continue
        wide = Slice(spare, 0, 2 * op.down.columns)
        gate, up = wide.split(op.down.columns, op.down.columns)
        yield ops.Project(op.source, op.norm, op.gate_up, wide), share
        yield ops.Combine(up, gate, gate, activation=op.activation), share_of_gating
        yield ops.Project(gate, None, (op.down,), op.destination, op.accumulate), share


def _stages(
    steps: Sequence[tuple[ops.Op, Sharer]], columns: ColumnMap, wanted: list[int], link: Any
) -> list[_Stage]:
    stages = []
    for op, sharer in reversed(steps):
        shares = [sharer(op, Demand(columns, wanted, rank, link)) for rank in range(link.ranks)]
        reads = [columns.bits(*(each for op in own for each in _read(op))) for own in shares]
        written = columns.bits(*_written(op))
        wanted = [later & ~written | now for later, now in zip(wanted, reads, strict=True)]
        stages.append(_Stage(op, shares, reads, wanted))
    return stages[::-1]


def _lacking(wanted: Sequence[int], held: Sequence[int]) -> int:
    lacking = 0
    for wants, has in zip(wanted, held, strict=True):
        lacking |= wants & ~has
    return lacking


def _gather(lacking: int, held: list[int], columns: ColumnMap, link: Any) -> list[ops.Op]:
    """Updates `held`. Of several ranks that have a column, the first sends it."""
    parts, unsent = list[Part](), lacking
    for rank, has in enumerate(held):
        parts += [Part(s.buffer, s.offset, s.size, rank) for s in columns.slices(unsent & has)]
        unsent, held[rank] = unsent & ~has, has | lacking
    if unsent:
        raise ValueError("one of its ops reads columns that no op has written")
    return [ops.Gather(link, tuple(parts))] if parts else []


def split_ops(whole: Sequence[ops.Op], link: Any) -> list[ops.Op]:
    """For the link's rank. Before and after them, all ranks have the caller's buffers whole."""
    steps = list(_with_sharers(whole))
    columns = ColumnMap(each for op, _ in steps for each in op.slices())
    callers = columns.widths.keys() & {HIDDEN_BUFFER, OUTPUT_BUFFER, SIDE_BUFFER}
    at_ends = [columns.bits(*(Slice(each, 0, columns.widths[each]) for each in callers))]
    held, own = at_ends * link.ranks, list[ops.Op]()
    for stage in _stages(steps, columns, at_ends * link.ranks, link):
        # An exchange also carries what later ops lack. None may come between Route and its experts.
        if _lacking(stage.reads, held) or isinstance(stage.whole, ops.Route):
            own += _gather(_lacking(stage.wanted, held), held, columns, link)
        own += stage.shares[link.rank]
        stale = columns.bits(*_written(stage.whole))
        for rank, shares in enumerate(stage.shares):
            fresh = columns.bits(*(each for op in shares for each in _written(op)))
            held[rank] = held[rank] & ~stale | fresh
    return own + _gather(_lacking(at_ends * link.ranks, held), held, columns, link)


class OwnStores:
    """Lays out a rank's stores, which hold only its heads."""

    def __init__(self, whole: Layout) -> None:
        self.layout = Layout(whole.cache_format, whole.depth)
        self._moved: dict[tuple[int, int], KVPlace] = {}

    def _kv_place(self, layer: int, old: KVPlace) -> KVPlace:
        if (key := (old.pool, old.index_in_pool)) not in self._moved:
            self._moved[key] = self.layout.add_kv(layer, old.spec)
        return self._moved[key]

    def place(self, layer: int, op: Any) -> ops.Op:
        """The op with its store in this layout. Ops must come in the order in which they run."""
        if attention := getattr(op, "attention", None):
            store = self._kv_place(layer, attention.store)
            op = replace(op, attention=replace(attention, store=store))
        elif isinstance(old := getattr(op, "store", None), KVPlace):
            op = replace(op, store=self._kv_place(layer, old))
        elif isinstance(old, RecurrentPlace):
            op = replace(op, store=self.layout.add_recurrent(layer, old.spec))
        return op  # type: ignore[no-any-return]
