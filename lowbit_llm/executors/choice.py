"""Gives each run of segments to the executor of its device."""

from collections.abc import Sequence
from itertools import groupby

import torch

from ..kernels.structs import SIDE_BUFFER
from ..ops.definitions import Select
from ..ops.lowering import Segment
from ..ops.native import NativeProgram
from ..ops.program import Ahead, Program, RotaryTables, Span
from ..state.layout import Layout
from .device_program import DeviceProgram


def _on_one_site(
    segments: Sequence[Segment], layout: Layout, side_width: int, strict: bool
) -> Program:
    if segments[0].site.executor == "native":
        return NativeProgram(segments, layout, side_width)
    if segments[0].site.executor == "torch":
        return DeviceProgram(segments, layout, side_width)
    from .triton.program import TritonProgram  # Triton is optional

    return TritonProgram(segments, layout, side_width, strict)


def program_of(
    segments: Sequence[Segment], layout: Layout, side_width: int = 0, strict: bool = False
) -> Program:
    """With `strict`, a kernel that fails its check raises, and does not give way to its twin."""
    runs = [list(run) for _, run in groupby(segments, lambda segment: segment.site)]
    if any(segment.selects for run in runs[:-1] for segment in run):
        runs[-1].insert(0, Segment([Select(SIDE_BUFFER + 1)], runs[-1][0].site))
    parts = [_on_one_site(run, layout, side_width, strict) for run in runs]
    return parts[0] if len(parts) == 1 else Chain(segments, layout, side_width, parts)


class Chain(Program):
    """Programs on one device after another. All tokens go on to the last, which may drop some."""

    def __init__(
        self, segments: Sequence[Segment], layout: Layout, side_width: int, parts: list[Program]
    ) -> None:
        super().__init__(segments, layout, side_width)
        self.parts = parts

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
        tokens, _ = self._check_step(
            spans, rotary, first_rotary_row, token_ids, hidden, side, ahead
        )
        whole = [span._replace(keep=span.end - span.start) for span in spans]
        rows, side_rows = hidden, side
        if rows is None:
            rows = torch.empty(tokens, self.hidden_size, dtype=torch.float32, device=self.device)
        for part in self.parts:
            rows = rows.to(part.device)
            side_rows = None if side_rows is None else side_rows.to(part.device)
            own = spans if part is self.parts[-1] else whole
            output = part.run(own, rotary, first_rotary_row, token_ids, rows, side_rows, ahead)
        for given, result in ((hidden, rows), (side, side_rows)):
            if given is not None and result is not None and result is not given:
                given.copy_(result)
        return output
