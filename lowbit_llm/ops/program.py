"""The interface of every executor: segments become a Program, which runs steps."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch

from ..kernels import structs
from ..kernels.library import float_pointer
from ..kernels.matrix import check_row
from ..kernels.structs import HIDDEN_BUFFER, OUTPUT_BUFFER, SIDE_BUFFER
from ..state.layout import Layout
from ..state.program_state import Advance
from .definitions import Embed
from .lowering import Segment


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

    def check(self, spans: Sequence[Span]) -> None:
        room = [left for span in spans for left in reversed(range(span.end - span.start))]
        for counts in self:
            pairs = zip(counts, room, strict=True)
            fits = len(counts) == len(room) and all(0 <= a <= b for a, b in pairs)
            if not fits or any(later < count - 1 for count, later in pairwise(counts)):
                raise ValueError(
                    "tokens that see each other must be neighbours, and be fed together"
                )


class RotaryTables:
    """Cos and sin [positions, size] for each kind of layer, on any device."""

    def __init__(self, tables: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        self.tables = [(cos.contiguous(), sin.contiguous()) for cos, sin in tables]
        self.positions = len(tables[0][0]) if tables else 0
        self.sizes = [cos.shape[-1] for cos, _ in tables]

    @cached_property
    def angles(self) -> list[torch.Tensor]:
        """Each [positions, size]: the cosines, and then the sines."""
        return [torch.cat([each.chunk(2, dim=1)[0] for each in pair], 1) for pair in self.tables]

    @cached_property
    def _addresses(self) -> list[list[int]]:
        self._on_cpu = [(cos.cpu(), sin.cpu()) for cos, sin in self.tables]
        return [
            [float_pointer(each, self.positions, size) for each in pair]
            for pair, size in zip(self._on_cpu, self.sizes, strict=True)
        ]

    def rows(self, first: int) -> ctypes.Array[structs.RotaryTable]:
        """For the native library."""
        rows = (structs.RotaryTable * len(self.sizes))()
        for row, (cos, sin), size in zip(rows, self._addresses, self.sizes, strict=True):
            row.cos, row.sin, row.size = cos + 4 * size * first, sin + 4 * size * first, size
        return rows


class Program(ABC):
    """Segments that follow each other, for sequences whose state has this layout."""

    def __init__(self, segments: Sequence[Segment], layout: Layout, side_width: int = 0) -> None:
        self.segments, self._layout = segments, layout
        self.device = segments[0].site.device  # on which it takes hidden states
        self._widths = widths = {HIDDEN_BUFFER: 0, OUTPUT_BUFFER: 0, SIDE_BUFFER: side_width}
        for segment in segments:
            for buffer, width in segment.buffer_widths.items():
                widths[buffer] = max(width, widths.get(buffer, 0))
        self.hidden_size, self._output_size = widths[HIDDEN_BUFFER], widths[OUTPUT_BUFFER]
        self._side_width = widths[SIDE_BUFFER]
        self._rotary_sizes = {each for segment in segments for each in segment.rotary_sizes}
        self.selects = any(segment.selects for segment in segments)
        first = segments[0].ops[0]
        self._table = first.table if isinstance(first, Embed) else None

    @abstractmethod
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

        Otherwise the results are in `hidden` and `side` [tokens, size], which then start with the
        kept tokens. One that begins with an embedding takes `token_ids`, and needs no `hidden`.
        """

    def runs_on(self) -> str | None:
        """For `explain`, unless it is the native library."""
        return None

    def _check_step(
        self,
        spans: Sequence[Span],
        rotary: RotaryTables,
        first_rotary_row: int,
        token_ids: Sequence[int],
        hidden: torch.Tensor | None,
        side: torch.Tensor | None,
        ahead: Ahead | None,
    ) -> tuple[int, int]:
        """Raises unless kernels can safely run the step. Gives its tokens, and those it keeps."""
        tokens = kept = 0
        for advance, start, end, keep in spans:
            layout = advance.state.layout
            if layout is not self._layout and layout != self._layout:
                raise ValueError("the cache does not belong to these layers")
            tokens, kept = tokens + end - start, kept + keep
        for table, least, most in self._rotary_sizes:
            size = rotary.sizes[table] if 0 <= table < len(rotary.sizes) else -1
            if size % 2 or not least <= size <= most:
                raise ValueError("the rotary tables do not belong to these layers")
        if rotary.sizes and not 0 <= first_rotary_row <= rotary.positions - tokens:
            end = first_rotary_row + tokens
            raise ValueError(f"the rotary tables have no rows {first_rotary_row} to {end}")
        if ahead is not None:
            ahead.check(spans)
        if self._side_width and side is None:
            raise ValueError("these layers need further inputs")
        if self._table is not None:
            if len(token_ids) != tokens:
                raise ValueError(f"{len(token_ids)} token ids cannot be those of {tokens} tokens")
            check_row(min(token_ids), self._table.rows)
            check_row(max(token_ids), self._table.rows)
        elif hidden is None:
            raise ValueError("a program without an embedding needs hidden states")
        return tokens, kept if self.selects else tokens
