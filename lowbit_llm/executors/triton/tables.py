"""A step's lengths and addresses. Kernels read them on the device, so one graph serves all."""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl

from ...kernels import structs
from ..frame import Frame, Rows


def _word(*fields: Any) -> tl.constexpr:
    return tl.constexpr(sum(field.offset for field in fields) // 8)


# A sequence is described by the native library's struct, as int64 words. Its pages come first.
_Sequence, _Recurrence = structs.Sequence, structs.Recurrence
SEQUENCE_WORDS = tl.constexpr(len(bytes(_Sequence())) // 8)
TOKENS, FIRST_ROW = _word(_Sequence.tokens), _word(_Sequence.first_row)
STATE, LOG, NEW_STATE, NEW_LOG, LOGGED, TENTATIVE, LOG_WIDTH = (
    _word(_Sequence.recurrence, getattr(_Recurrence, name))
    for name in ("state", "log", "new_state", "new_log", "logged", "tentative", "log_width")
)
PAGE_TOKENS, STATE_COLUMNS = tl.constexpr(structs.PAGE_TOKENS), tl.constexpr(structs.STATE_COLUMNS)


class Tokens(NamedTuple):
    """int64 tensors with an entry for each row."""

    sequence: Any  # -1 for a row to spare
    position: Any
    index: Any  # within its span
    left: Any  # the tokens of its span from it on
    ahead: Any
    ahead_in_window: Any
    behind: Any  # the earlier tokens that see it in a layer with a window
    source: Any  # its id or, after Select, its row before


def _describe(rows: Rows, sources: list[int], columns: np.ndarray) -> None:
    table, row = Tokens(*columns), 0
    table.sequence[:] = -1
    table.source[: len(sources)] = sources
    for sequence, (advance, start, end, _) in enumerate(rows.spans):
        own, index = slice(row, row := row + end - start), np.arange(end - start)
        table.sequence[own], table.position[own] = sequence, advance.past + start + index
        table.index[own], table.left[own] = index, end - start - index
    if rows.ahead:
        table.ahead[:row], table.ahead_in_window[:row] = rows.ahead
        # The last row that each sees never decreases.
        index = np.arange(row)
        table.behind[:row] = index - np.searchsorted(index + table.ahead_in_window[:row], index)


class TritonFrame(Frame):
    def __init__(
        self,
        tokens: int,
        kept: int | None,
        widths: dict[int, int],
        device: torch.device,
        sequences: int,
        longest: int,
    ) -> None:
        """For so many sequences, none of which is longer than `longest`."""
        super().__init__(tokens, kept, widths, device)
        self.sequence_count, self.longest = sequences, longest
        # Even lengths keep every column aligned alike.
        self._stages = list(dict.fromkeys((self.first, self.last)))
        self._sizes = [len(Tokens._fields) * (each.count + each.count % 2) for each in self._stages]
        self._sizes.append(sequences * SEQUENCE_WORDS.value)
        self._words = self.first.empty(sum(self._sizes), dtype=torch.int64)
        *tables, self.sequences = self._words.split(self._sizes)
        self.tokens = {
            rows: Tokens(*table.view(len(Tokens._fields), rows.count + rows.count % 2))
            for rows, table in zip(self._stages, tables, strict=True)
        }

    def upload(self) -> None:
        """After `begin`. It is a single copy."""
        words = np.zeros(len(self._words), np.int64)
        *tables, described = np.split(words, np.cumsum(self._sizes[:-1]))
        sources = list(self.first.token_ids), self.first.kept_rows()
        for rows, own, table in zip(self._stages, sources, tables, strict=False):
            _describe(
                rows, own, table.reshape(len(Tokens._fields), len(table) // len(Tokens._fields))
            )
        sequences = (structs.Sequence * self.sequence_count).from_buffer(described)
        for sequence, (span, span_rows) in zip(sequences, self.first.by_span(), strict=False):
            span.advance.describe(sequence, span.start, span.end, span.keep, self.first.device)
            sequence.first_row = span_rows.start
        self._words.copy_(torch.from_numpy(words))
