"""Runs an op's torch twin on a frame's buffers and on the sequences' real stores."""

from dataclasses import dataclass, field

import torch

from ..devices import operations
from ..formats import PackedWeight
from ..kernels.structs import OUTPUT_BUFFER
from ..ops import definitions as ops
from ..ops.program import Span
from ..ops.twins import TwinStep, run_twin
from ..state.layout import KVPlace, RecurrentPlace
from .frame import Frame, Rows, angles_buffer


@dataclass
class DeviceStep(TwinStep):
    """Packed weights go through their device's back end."""

    span: Span = field(kw_only=True)

    def linear(self, weight: PackedWeight, inputs: torch.Tensor) -> torch.Tensor:
        return operations.linear(weight, inputs)

    def look_up(self, table: PackedWeight, ids: torch.Tensor) -> torch.Tensor:
        return operations.embedding(table, ids)

    def angles(self, table: int) -> torch.Tensor:
        return self.buffers[angles_buffer(table)]

    def cache(self, place: KVPlace, *fields: torch.Tensor) -> None:
        advance = self.span.advance
        pages = advance.state.pools[place.pool]
        pages.write(place.index_in_pool, advance.past + self.span.start, *fields)

    def cached(self, place: KVPlace, field: int) -> torch.Tensor:
        advance = self.span.advance
        pages = advance.state.pools[place.pool]
        return pages.read(place.index_in_pool, advance.past + self.span.end, field).transpose(0, 1)

    def tentative(self) -> int:
        return self.span.advance.tentative * (self.span.end == self.span.advance.tokens)

    def recurrent(self, place: RecurrentPlace) -> tuple[torch.Tensor, torch.Tensor]:
        block, log, _ = self.span.advance.before(self.span.start, place.device)
        return place.state_in(block), place.log_in(log)

    def remember(self, place: RecurrentPlace, state: torch.Tensor, log: torch.Tensor) -> None:
        assert self.span.advance.new is not None
        new = self.span.advance.new.on(place.device)
        place.state_in(new.block).copy_(state)
        place.log_in(new.log)[: len(log)] = log


def _select(frame: Frame) -> None:
    kept = torch.tensor(frame.first.kept_rows(), dtype=torch.long, device=frame.first.device)
    for buffer, rows in frame.first.buffers.items():
        if buffer != OUTPUT_BUFFER:
            frame.last.buffers[buffer][: len(kept)] = rows[kept]


def run_as_twin(op: ops.Op, frame: Frame, rows: Rows, kind: type[DeviceStep] = DeviceStep) -> None:
    if isinstance(op, ops.Select):
        _select(frame)
        return
    parts = list(rows.by_span())
    if parts and not isinstance(op, (*ops.STATEFUL, ops.Attend)):
        parts = [(parts[0][0], slice(0, parts[-1][1].stop))]
    for span, own in parts:
        step = kind({index: each[own] for index, each in rows.buffers.items()}, span=span)
        if isinstance(op, ops.Embed):
            step.token_ids = torch.tensor(rows.token_ids, device=rows.device)
        elif isinstance(op, ops.Attend) and rows.ahead:
            counts = rows.ahead.in_window if op.attention.window else rows.ahead.full
            step.ahead = torch.tensor(counts[own], device=rows.device)
        run_twin(op, step)
