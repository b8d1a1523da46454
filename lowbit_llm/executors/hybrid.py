"""Experts that a device and the CPU compute at the same time.

A RoutedExperts becomes:

    SendRouting    starts to copy the inputs to the host, and looks the experts up in the cache
    ExpertSlots    the hits
    ...            whatever does not need the result, such as a shared expert
    FillMisses     the host waits only for that copy, so the CPU works beside the device
    Combine        sums each token's slots in its own order, wherever they were computed
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np
import torch

from ..kernels.structs import SIDE_BUFFER
from ..ops import definitions as ops
from ..ops.operands import Slice, require
from .expert_cache import Copies, ExpertCache
from .frame import Rows

# A step holds it. All of a model's programs share its caches, and all models share the CPU.
TURN = threading.Lock()

_MOVABLE = ops.Project, ops.FloatProject, ops.GatedMlp, ops.Normalize, ops.Combine


def _stream_of(device: torch.device) -> Any:
    """None where copies must block."""
    current = getattr(torch.get_device_module(device), "current_stream", None)
    return None if current is None or device.type == "cpu" else current(device)


def _host_tensor(*shape: int, dtype: torch.dtype, pinned: bool) -> torch.Tensor:
    """torch recycles pinned memory, but not before the copies that use it have ended."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pinned)


def _columns(rows: Rows, part: Slice) -> torch.Tensor:
    """Without the rows to spare."""
    tokens = sum(span.end - span.start for span in rows.spans)
    return rows.buffers[part.buffer][:tokens, part.offset : part.offset + part.width]


class _Transfer:
    """Of a step's inputs and routing to the host."""

    rows: torch.Tensor | None = None
    event: Any = None  # None if the copy has blocked


@dataclass(frozen=True, eq=False)
class HostOp(ops.Op):
    source: Slice
    routing: Slice
    places: Slice  # the routing, with places on the device for the experts' numbers
    slots: Slice
    cache: ExpertCache
    transfer: _Transfer

    def check(self) -> None:
        self.cache.host.check()

    def on_device(self, copies: Copies) -> ops.ExpertSlots:
        return ops.ExpertSlots(self.source, self.places, copies.experts, self.slots)

    def run(self, rows: Rows, launch: Callable[[ops.Op], None]) -> None:
        """`launch` runs another op on the same rows."""
        raise NotImplementedError


class SendRouting(HostOp):
    def run(self, rows: Rows, launch: Callable[[ops.Op], None]) -> None:
        routing, stream = _columns(rows, self.routing), _stream_of(rows.device)
        if not len(routing):
            return
        self.cache.adapt()
        both, overlaps = torch.cat((_columns(rows, self.source), routing), 1), stream is not None
        on_host = _host_tensor(*both.shape, dtype=torch.float32, pinned=overlaps)
        self.transfer.rows = on_host.copy_(both, non_blocking=overlaps)
        self.transfer.event = stream.record_event() if overlaps else None
        if self.cache.copies is not None:
            self.cache.copies.translate(routing, _columns(rows, self.places))


class FillMisses(HostOp):
    def _stream_in(self, wave: list[int], rows: Rows, launch: Callable[[ops.Op], None]) -> None:
        """The next wave gets this one's memory, and the stream keeps the two apart."""
        copies = Copies(self.cache.host, wave, rows.device)
        copies.translate(_columns(rows, self.routing), _columns(rows, self.places))
        launch(self.on_device(copies))

    def run(self, rows: Rows, launch: Callable[[ops.Op], None]) -> None:
        outputs, experts, transfer = _columns(rows, self.slots), self.cache.host, self.transfer
        if not len(outputs):
            return
        if overlaps := transfer.event is not None:
            transfer.event.synchronize()
        assert transfer.rows is not None
        given, transfer.rows = transfer.rows.numpy(), None
        chosen = given[:, -experts.per_token :].astype(np.intp)
        streamed, slots = self.cache.divide(chosen, [span.end - span.start for span in rows.spans])
        for wave in self.cache.waves(streamed):
            self._stream_in(wave, rows, launch)
        if not len(slots):
            return
        results = _host_tensor(len(slots), self.slots.size, dtype=torch.float32, pinned=overlaps)
        where = _host_tensor(2, len(slots), dtype=torch.int64, pinned=overlaps)
        where.numpy()[:] = np.divmod(slots, experts.per_token)
        tokens, ranks = where.to(rows.device, non_blocking=overlaps)
        self.cache.run_on_cpu(given, slots, results)
        by_slot = outputs.unflatten(1, (experts.per_token, -1))
        by_slot[tokens, ranks] = results.to(rows.device, non_blocking=overlaps)


def _written(op: Any) -> set[int]:
    if isinstance(op, ops.Route | HostOp):
        parts = (op.scores, op.routing) if isinstance(op, ops.Route) else (op.places, op.slots)
        return {part.buffer for part in parts}
    return {op.destination.buffer}


def _commutes(op: ops.Op, others: list[ops.Op]) -> bool:
    def disturbs(writer: ops.Op, other: ops.Op) -> bool:
        return any(part.buffer in _written(writer) for part in other.slices())

    return not any(disturbs(op, other) or disturbs(other, op) for other in others)


def _delay(before: list[ops.Op], pinned: list[ops.Op]) -> list[ops.Op]:
    """Pops ops off `before`. Gives those that can follow `pinned`; the others join it."""
    delayed: list[ops.Op] = []
    while before and isinstance(before[-1], _MOVABLE):
        op = before.pop()
        (delayed if _commutes(op, pinned) else pinned).insert(0, op)
    return delayed


def _advance(
    after: list[ops.Op], pinned: list[ops.Op], new_rows: Callable[[int], Slice]
) -> list[ops.Op]:
    """The mirror of `_delay`. Of an op that adds to the experts' output, only the sum stays."""
    advanced: list[ops.Op] = []
    while after and isinstance(op := after[0], _MOVABLE):
        after.pop(0)
        if _commutes(op, pinned):
            advanced.append(op)
            continue
        # An adapter's part is added by itself, and another order would change the bits.
        if isinstance(op, ops.GatedMlp | ops.Project) and op.accumulate:
            last = (op.down,) if isinstance(op, ops.GatedMlp) else op.weights
            apart = replace(op, destination=new_rows(op.destination.size), accumulate=False)
            if _commutes(apart, pinned) and not any(each.lora for each in last):
                advanced.append(apart)
                pinned.append(ops.Combine(apart.destination, None, op.destination, True))
                continue
        pinned.append(op)
    return advanced


def share_with_cpu(
    layer: list[ops.Op], routed: ops.RoutedExperts, cache: ExpertCache
) -> list[ops.Op]:
    """A layer's ops, with the same results, for a `routed` whose weights are on the CPU."""
    at, experts = layer.index(routed), routed.experts
    before, route, after = layer[: at - 1], layer[at - 1], layer[at + 1 :]
    require(isinstance(route, ops.Route) and route.scores.size == experts.count, "experts")
    buffers = count(1 + max(SIDE_BUFFER, *(part.buffer for op in layer for part in op.slices())))

    def new_rows(width: int) -> Slice:
        return Slice(next(buffers), 0, width)

    places = new_rows(routed.routing.size)
    slots = new_rows(experts.per_token * experts.hidden_size).heads(experts.hidden_size)
    fields = routed.source, routed.routing, places, slots, cache, _Transfer()
    send, shares = SendRouting(*fields), replace(routed.routing, size=experts.per_token).heads(1)
    gate = None if experts.scales_input else shares
    first: list[ops.Op] = [route, send]
    last = [FillMisses(*fields), ops.Combine(slots, gate, routed.destination, routed.accumulate)]
    hits = [] if cache.copies is None else [send.on_device(cache.copies)]
    meanwhile = _delay(before, first) + _advance(after, last, new_rows)
    return [*before, *first, *hits, *meanwhile, *last, *after]
