"""The memory of a step on a device."""

from collections.abc import Iterator, Sequence

import torch

from ..kernels.structs import OUTPUT_BUFFER
from ..ops.program import Ahead, Span


def angles_buffer(rotary_table: int) -> int:
    """Each rotary table's rows for the step's tokens are one more buffer."""
    return -1 - rotary_table


class Rows:
    """The buffers of a step's tokens, before Select or after it. There may be rows to spare."""

    def __init__(self, count: int, widths: dict[int, int], device: torch.device) -> None:
        self.count, self.device = count, device
        # Kernels are specialized on alignment, so it must not depend on a program's other ops.
        self.buffers = {
            buffer: self.empty(count, width + -width % 16)[:, :width]
            for buffer, width in widths.items()
            if width
        }
        self.spans: Sequence[Span] = ()
        self.token_ids: Sequence[int] = ()
        self.ahead: Ahead | None = None

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def by_span(self) -> Iterator[tuple[Span, slice]]:
        """Each span that has tokens, with its rows."""
        first = 0
        for span in self.spans:
            if count := span.end - span.start:
                yield span, slice(first, first := first + count)

    def kept_rows(self) -> list[int]:
        return [
            row for span, own in self.by_span() for row in range(own.stop - span.keep, own.stop)
        ]


class Frame:
    """Room for steps of up to so many tokens, of which Select keeps up to `kept`."""

    def __init__(
        self, tokens: int, kept: int | None, widths: dict[int, int], device: torch.device
    ) -> None:
        """`kept` is None for a program without Select."""
        before = widths if kept is None else widths | {OUTPUT_BUFFER: 0}
        self.first = Rows(tokens, before, device)
        self.last = self.first if kept is None else Rows(kept, widths, device)

    def begin(self, spans: Sequence[Span], token_ids: Sequence[int], ahead: Ahead | None) -> None:
        first, last = self.first, self.last
        first.spans, first.token_ids, first.ahead = spans, token_ids, ahead
        if last is not first:
            last.spans = [span._replace(start=span.end - span.keep) for span in spans]
            kept = first.kept_rows() if ahead else []
            last.ahead = ahead and Ahead(*([counts[row] for row in kept] for counts in ahead))

    def end(self) -> None:
        """A frame that is kept for later steps must not keep their caches alive."""
        self.first.spans = self.last.spans = ()
