"""The executor that needs nothing but torch: each op runs as its twin."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch

from ..kernels.structs import HIDDEN_BUFFER, OUTPUT_BUFFER, SIDE_BUFFER
from ..ops import definitions as ops
from ..ops.lowering import Segment
from ..ops.program import Ahead, Program, RotaryTables, Span
from ..state.layout import Layout
from .device_twins import run_as_twin
from .frame import Frame, Rows, angles_buffer
from .hybrid import TURN, HostOp


@contextmanager
def plain_arithmetic(device: torch.device) -> Iterator[None]:
    """No gradients and no autocast. Any tensor may be written to."""
    casts = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    with (
        torch.inference_mode(),
        torch.autocast(device.type, enabled=False) if casts else nullcontext(),
    ):
        yield


class DeviceProgram(Program):
    """A step's inputs, from any device, are copied into a frame, and its results out of it."""

    def __init__(self, segments: Sequence[Segment], layout: Layout, side_width: int = 0) -> None:
        super().__init__(segments, layout, side_width)
        is_hybrid = any(isinstance(op, HostOp) for each in segments for op in each.ops)
        # Frames may be kept, and then serve one step at a time.
        self._lock = TURN if is_hybrid else threading.Lock()

    def runs_on(self) -> str:
        return f"in torch on {self.device}"

    def _ops_in(self, frame: Frame) -> Iterator[tuple[ops.Op, Rows]]:
        rows = frame.first
        for segment in self.segments:
            for op in segment.ops:
                yield op, rows
                rows = frame.last if isinstance(op, ops.Select) else rows

    def _frame_for(
        self, spans: Sequence[Span], tokens: int, kept: int, widths: dict[int, int]
    ) -> Frame:
        return Frame(tokens, kept if self.selects else None, widths, self.device)

    def _runs_in_python(self, op: ops.Op) -> bool:
        """Such an op may wait for the device, so no graph can hold it."""
        return True

    def _run_in_python(self, op: ops.Op, frame: Frame, rows: Rows) -> None:
        if isinstance(op, HostOp):
            op.run(rows, lambda other: self._run_once(other, frame, rows))
        else:
            run_as_twin(op, frame, rows)

    def _run_once(self, op: ops.Op, frame: Frame, rows: Rows) -> None:
        """An op that is made for this step alone."""
        run_as_twin(op, frame, rows)

    def _execute(self, frame: Frame) -> None:
        for op, rows in self._ops_in(frame):
            self._run_in_python(op, frame, rows)

    def run(
        self,
        spans: Sequence[Span],
        rotary: RotaryTables,
        first_rotary_row: int = 0,
        token_ids: Sequence[int] = (),
        hidden: torch.Tensor | None = None,
        side: torch.Tensor | None = None,
        ahead: Ahead | None = None,
    ) -> torch.Tensor | None:
        tokens, kept = self._check_step(
            spans, rotary, first_rotary_row, token_ids, hidden, side, ahead
        )
        for advance, start, end, keep in spans:
            advance.check_part(start, end, keep)
        given = {HIDDEN_BUFFER: hidden, SIDE_BUFFER: side}
        in_place = {b: rows for b, rows in given.items() if rows is not None and self._widths[b]}
        for buffer, rows in in_place.items():
            if rows.shape != (tokens, self._widths[buffer]):
                raise ValueError(f"{tuple(rows.shape)} are not the rows of this step")
        angles = {
            angles_buffer(table): rotary.angles[table][first_rotary_row:][:tokens]
            for table, _, _ in self._rotary_sizes
        }
        widths = self._widths | {buffer: rows.shape[1] for buffer, rows in angles.items()}
        with self._lock:
            with plain_arithmetic(self.device):
                frame = self._frame_for(spans, tokens, kept, widths)
                for buffer, rows in (in_place | angles).items():
                    frame.first.buffers[buffer][:tokens].copy_(rows)
                try:
                    frame.begin(spans, token_ids, ahead)
                    self._execute(frame)
                finally:
                    frame.end()
                for buffer, rows in () if self._output_size else in_place.items():
                    rows[:kept].copy_(frame.last.buffers[buffer][:kept])
            output = frame.last.buffers.get(OUTPUT_BUFFER)
            if output is None:
                return None
            return output[:kept].clone(memory_format=torch.contiguous_format)
