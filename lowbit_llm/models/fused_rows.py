"""Modules outside the layers, such as the final norm, run as ops.

torch's own operations give a row other bits in another batch.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..executors.choice import program_of
from ..kernels.structs import OUTPUT_BUFFER
from ..nn.extend import Transient
from ..nn.same_bits import needs_torch
from ..ops.lowering import Segment
from ..ops.operands import Slice
from ..ops.program import Program, RotaryTables, Span
from ..state.layout import Layout
from ..state.program_state import Advance, ProgramState
from .builder import Builder, Common, Pending
from .family import Family
from .lora import AdapterWatch
from .plan import has_hooks
from .watch import Watch

Describe = Callable[[Builder, Any], Pending]

_STATELESS = Layout()


def output_segment(common: Common, module: nn.Module, describe: Describe) -> Segment:
    """From the hidden buffer to the output buffer. Raises ValueError unless the ops can do that."""

    def write(b: Builder, watched: Any) -> None:
        output = describe(b, watched)
        output.write(Slice(OUTPUT_BUFFER, 0, output.width), False)

    builder = Builder(common).build(module, write)
    if builder.problem:
        raise ValueError(builder.problem)
    return Segment(builder.ops, builder.site)


@dataclass
class RowFusion:
    family: Family
    config: Any
    strict: bool = False
    built: Transient = field(default_factory=Transient)  # two watches, and a program or None


class FusedRows(nn.Module):
    """For a family's final module or another of its outer norms."""

    _lowbit_rows: RowFusion

    def _lowbit_program(self) -> Program | None:
        fusion = self._lowbit_rows
        if fusion.built.value is None or not all(w.is_unchanged() for w in fusion.built.value[0]):
            watch, program = Watch(), None
            common = Common(fusion.family, fusion.config, None, Layout(), watch)
            watch.add(self)
            with suppress(ValueError):
                segment = output_segment(common, self, fusion.family.ending)
                program = program_of([segment], _STATELESS, strict=fusion.strict)
            fusion.built.value = (watch, AdapterWatch(self)), program
        return fusion.built.value[1]  # type: ignore[no-any-return]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._lowbit_rows.built.value = None  # it would keep the old device's memory
        return super()._apply(*args, **kwargs)

    def forward(self, hidden_states: torch.Tensor) -> Any:
        is_watched = bool(self._modules) and has_hooks(list(self.modules())[1:])
        is_plain = not needs_torch(hidden_states, self.parameters(), hidden_states.device)
        if not is_plain or is_watched or not hidden_states.numel():
            return super().forward(hidden_states)
        program = self._lowbit_program()
        given = hidden_states.device, hidden_states.shape[-1]
        if program is None or given != (program.device, program.hidden_size):
            return super().forward(hidden_states)
        rows = hidden_states.detach().reshape(-1, program.hidden_size).contiguous()
        span = Span(Advance(ProgramState(_STATELESS), len(rows)), 0, len(rows), len(rows))
        output = program.run([span], RotaryTables([]), hidden=rows)
        assert output is not None
        return output.view(*hidden_states.shape[:-1], -1)
