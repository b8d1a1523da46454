"""Runs segments of ops on the CPU, in the native library."""

import ctypes
from collections.abc import Sequence

import torch

from ..kernels import structs
from ..kernels.library import call, empty_floats, float_pointer
from ..state.layout import Layout
from .lowering import Segment
from .program import Ahead, Program, RotaryTables, Span

# With more tokens, each segment is a call of its own, so that Ctrl-C is seen between layers.
_TOKENS_IN_ONE_CALL = 32


class NativeProgram(Program):
    def __init__(self, segments: Sequence[Segment], layout: Layout, side_width: int = 0) -> None:
        super().__init__(segments, layout, side_width)
        # The first op of each call. Dropped tokens stay dropped only within a call.
        self._starts, count, selects = [], 0, False
        for segment in segments:
            self._starts += [] if selects else [count]
            count, selects = count + len(segment.ops), selects or segment.selects
        self._ops = (structs.Op * count)(*(op for each in segments for op in each.structs))
        widths = [self._widths.get(buffer, 0) for buffer in range(max(self._widths) + 1)]
        self._width_array = (ctypes.c_int32 * len(widths))(*widths)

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
        sequences, first_row = (structs.Sequence * len(spans))(), 0
        for sequence, (advance, start, end, keep) in zip(sequences, spans, strict=True):
            advance.describe(sequence, start, end, keep)
            sequence.first_row, first_row = first_row, first_row + end - start
        step = structs.Step(sequences, len(spans), None, rotary.rows(first_rotary_row))
        widths = self._width_array
        step.buffer_widths, step.buffer_count = ctypes.addressof(widths), len(widths)
        if ahead is not None:
            counts = [(ctypes.c_int32 * tokens)(*each) for each in ahead]
            step.ahead, step.ahead_in_window = map(ctypes.addressof, counts)
        if self._side_width and side is not None:
            step.side = float_pointer(side, tokens, self._side_width)
        if self._table is not None:
            ids = (ctypes.c_int64 * tokens)(*token_ids)
            step.token_ids = ctypes.addressof(ids)
        starts = self._starts if tokens > _TOKENS_IN_ONE_CALL else self._starts[:1]
        if hidden is None and len(starts) > 1:
            hidden = empty_floats(tokens, self.hidden_size)
        if hidden is not None:
            step.hidden = float_pointer(hidden, tokens, self.hidden_size)
        output = None
        if self._output_size:
            output = empty_floats(kept, self._output_size)
            step.output = output.data_ptr()
        for start, end in zip(starts, [*starts[1:], len(self._ops)], strict=True):
            call("lowbit_run", self._ops[start], end - start, step)
        return output
