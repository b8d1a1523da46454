"""The tokens of one forward call, laid out as the ops take them: without padding."""

from collections.abc import Iterator, Sequence

import torch

from ..kernels.chunks import chunk_bounds
from ..nn.batch_state import BatchState
from ..ops.program import Ahead, Program, RotaryTables, Span
from ..state.program_state import Advance
from .rotary import Rotary


class PackedCall:
    def __init__(
        self,
        batch: BatchState,
        mask: torch.Tensor | None,
        tokens: int,
        chunk_tokens: int,
        ahead: torch.Tensor | None = None,
    ) -> None:
        """`mask` has passed `padding_problem`. `ahead` is [batch, tokens, 2], as in Ahead."""
        past = batch.slots
        batch.announce(None if mask is None else mask[:, past:].bool())
        self.shape, self._chunk_tokens = (len(batch.rows), tokens), chunk_tokens
        self._counts = batch.counts(past, past + tokens)
        self._pasts = [row.length for row in batch.rows]
        is_padded = sum(self._counts) != len(self._counts) * tokens
        self._real = batch.real_slots(past, past + tokens) if is_padded else None
        self._ahead = None if ahead is None else Ahead(*self.pack(ahead).T.tolist())
        self.sequences = list(zip(batch.rows, self._counts, strict=True))
        self.side: torch.Tensor | None = None

    def positions(self) -> torch.Tensor:
        """[batch, tokens], counting real tokens only, so that padding changes no bit."""
        pasts = torch.tensor(self._pasts)[:, None]
        if self._real is None:
            return pasts + torch.arange(self.shape[1])
        return (pasts + self._real.cumsum(1) - 1).clamp(min=0)

    def pack(self, values: torch.Tensor) -> torch.Tensor:
        """[batch or 1, tokens, n] to [real tokens, n]. It may share memory with `values`."""
        if self._real is None and values.shape[:2] == self.shape and values.is_contiguous():
            return values.view(-1, values.shape[2])  # fewer operations for the usual case
        values = values.expand(*self.shape, -1)
        return (values.flatten(0, 1) if self._real is None else values[self._real]).contiguous()

    def _unpack(self, values: torch.Tensor) -> torch.Tensor:
        """The reverse of `pack`, with zeros for padding."""
        if self._real is None:
            return values.view(*self.shape, -1)
        padded = values.new_zeros(*self.shape, values.shape[-1])
        padded[self._real] = values
        return padded

    def _chunks(self, advances: Sequence[Advance]) -> Iterator[list[Span]]:
        """Short sequences share a chunk. Long ones are cut, but not where a token sees ahead."""
        chunk, room, first, ahead = list[Span](), self._chunk_tokens, 0, self._ahead
        for advance in advances:
            bounds = chunk_bounds(advance.tokens - advance.tentative, self._chunk_tokens)
            starts = [0] + [
                start
                for start, _ in bounds[1:]
                if ahead is None or not any(counts[first + start - 1] for counts in ahead)
            ]
            first += advance.tokens
            for start, end in zip(starts, [*starts[1:], advance.tokens], strict=True):
                if chunk and end - start > room:
                    yield chunk
                    chunk, room = [], self._chunk_tokens
                chunk += [Span(advance, start, end, end - start)] if end > start else []
                room -= end - start
        if chunk:
            yield chunk

    def run(
        self,
        program: Program,
        advances: Sequence[Advance],
        hidden: torch.Tensor,
        rotary: Sequence[Rotary],
    ) -> torch.Tensor:
        """Runs hidden [batch, tokens, size], which it may overwrite, through the program."""
        packed, first = self.pack(hidden).to(program.device), 0
        tables = RotaryTables([(self.pack(cos), self.pack(sin)) for cos, sin in rotary])
        self.side = None if self.side is None else self.side.to(program.device)
        for spans in self._chunks(advances):
            end = first + sum(span.keep for span in spans)
            side = None if self.side is None else self.side[first:end]
            ahead = self._ahead and self._ahead.part(first, end)
            program.run(spans, tables, first, (), packed[first:end], side, ahead)
            first = end
        return self._unpack(packed.to(hidden.device))
