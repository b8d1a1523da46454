"""Runs segments of ops on the CPU, in the native library."""

import ctypes
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from ..kernels import structs
from ..kernels.library import call, empty_floats, float_pointer
from ..kernels.matrix import check_row
from ..kernels.structs import HIDDEN_BUFFER, OUTPUT_BUFFER, SIDE_BUFFER
from ..state.layout import Layout
from ..state.program_state import Advance
from .definitions import Embed
from .lowering import Segment

# With more tokens, each segment is a call of its own, so that Ctrl-C is seen between layers.
_TOKENS_IN_ONE_CALL = 32


class Span(NamedTuple):
    """Tokens [start, end) of a sequence's step. Select keeps the last `keep` of them."""

    advance: Advance
    start: int
    end: int
    keep: int


class Ahead(NamedTuple):
    """For each token of a step, how many later ones it sees, as an image's tokens may."""

    full: Sequence[int]  # in layers without a window
    in_window: Sequence[int]

    def part(self, start: int, end: int) -> "Ahead":
        return Ahead(self.full[start:end], self.in_window[start:end])


def _checked_ahead(counts: Sequence[int], spans: Sequence[Span]) -> ctypes.Array[ctypes.c_int32]:
    room = [left for span in spans for left in reversed(range(span.end - span.start))]
    fits = len(counts) == len(room) and all(0 <= a <= b for a, b in zip(counts, room, strict=True))
    if not fits or any(later < count - 1 for count, later in pairwise(counts)):
        raise ValueError("tokens that see each other must be neighbours, and be fed together")
    return (ctypes.c_int32 * len(counts))(*counts)


class RotaryTables:
    """Cos and sin [positions, size] for each kind of layer."""

    def __init__(self, tables: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        self._tables = [(cos.contiguous(), sin.contiguous()) for cos, sin in tables]
        self.positions = len(tables[0][0]) if tables else 0
        self.sizes = [cos.shape[-1] for cos, _ in tables]
        self._addresses = [
            [float_pointer(each, self.positions, size) for each in pair]
            for pair, size in zip(self._tables, self.sizes, strict=True)
        ]

    def rows(self, first: int, count: int) -> ctypes.Array[structs.RotaryTable]:
        if self.sizes and not 0 <= first <= self.positions - count:
            raise ValueError(f"the rotary tables have no rows {first} to {first + count}")
        rows = (structs.RotaryTable * len(self.sizes))()
        for row, (cos, sin), size in zip(rows, self._addresses, self.sizes, strict=True):
            row.cos, row.sin, row.size = cos + 4 * size * first, sin + 4 * size * first, size
        return rows


class NativeProgram:
    """Segments that follow each other, for sequences whose state has this layout."""

    def __init__(self, segments: Sequence[Segment], layout: Layout, side_width: int = 0) -> None:
        self.segments, self._layout = segments, layout
        widths = {HIDDEN_BUFFER: 0, OUTPUT_BUFFER: 0, SIDE_BUFFER: side_width}
        self._rotary_sizes = {each for segment in segments for each in segment.rotary_sizes}
        # The first op of each call. Dropped tokens stay dropped only within a call.
        self._starts, count, self._selects = [], 0, False
        for segment in segments:
            self._starts += [] if self._selects else [count]
            count, self._selects = count + len(segment.ops), self._selects or segment.selects
            for buffer, width in segment.buffer_widths.items():
                widths[buffer] = max(width, widths.get(buffer, 0))
        self._ops = (structs.Op * count)(*(op for each in segments for op in each.structs))
        self._widths = (ctypes.c_int32 * (max(widths) + 1))(
            *(widths.get(buffer, 0) for buffer in range(max(widths) + 1))
        )
        self.hidden_size, self._output_size = widths[HIDDEN_BUFFER], widths[OUTPUT_BUFFER]
        self._side_width = widths[SIDE_BUFFER]
        first = segments[0].ops[0]
        self._table = first.table if isinstance(first, Embed) else None

    def _check_rotary(self, rotary: RotaryTables) -> None:
        for table, least, most in self._rotary_sizes:
            size = rotary.sizes[table] if 0 <= table < len(rotary.sizes) else -1
            if size % 2 or not least <= size <= most:
                raise ValueError("the rotary tables do not belong to these layers")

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
        """Returns the output buffer of the kept tokens, such as their logits, if an op writes it.

        `hidden` and `side` [tokens, size] are updated in place, and afterwards start with the kept
        tokens. A program that begins with an embedding takes `token_ids`, and needs no `hidden`.
        """
        sequences, tokens, kept = (structs.Sequence * len(spans))(), 0, 0
        for sequence, (advance, start, end, keep) in zip(sequences, spans, strict=True):
            layout = advance.state.layout
            if layout is not self._layout and layout != self._layout:
                raise ValueError("the cache does not belong to these layers")
            advance.describe(sequence, start, end, keep)
            sequence.first_row = tokens
            tokens, kept = tokens + end - start, kept + keep
        self._check_rotary(rotary)
        step = structs.Step(sequences, len(spans), None, rotary.rows(first_rotary_row, tokens))
        step.buffer_widths, step.buffer_count = ctypes.addressof(self._widths), len(self._widths)
        if ahead is not None:
            counts = [_checked_ahead(each, spans) for each in ahead]
            step.ahead, step.ahead_in_window = map(ctypes.addressof, counts)
        if self._side_width:
            if side is None:
                raise ValueError("these layers need further inputs")
            step.side = float_pointer(side, tokens, self._side_width)
        if self._table is not None:
            if len(token_ids) != tokens:
                raise ValueError(f"{len(token_ids)} token ids cannot be those of {tokens} tokens")
            check_row(min(token_ids), self._table.rows)
            check_row(max(token_ids), self._table.rows)
            ids = (ctypes.c_int64 * tokens)(*token_ids)
            step.token_ids = ctypes.addressof(ids)
        elif hidden is None:
            raise ValueError("a program without an embedding needs hidden states")
        starts = self._starts if tokens > _TOKENS_IN_ONE_CALL else self._starts[:1]
        if hidden is None and len(starts) > 1:
            hidden = empty_floats(tokens, self.hidden_size)
        if hidden is not None:
            step.hidden = float_pointer(hidden, tokens, self.hidden_size)
        output = None
        if self._output_size:
            output = empty_floats(kept if self._selects else tokens, self._output_size)
            step.output = output.data_ptr()
        for start, end in zip(starts, [*starts[1:], len(self._ops)], strict=True):
            call("lowbit_run", self._ops[start], end - start, step)
        return output
