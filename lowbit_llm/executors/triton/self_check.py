"""Before an op's kernels first run on a device, they must agree there with its twin."""

import copy
import warnings
from collections.abc import Hashable
from typing import Any

import torch

from ...devices.probe import backend_of
from ...devices.torch_ops import TorchOps, multiply_stored
from ...formats import PackedWeight, reference
from ...kernels.structs import PAGE_TOKENS
from ...ops import definitions as ops
from ...ops.program import Ahead, Span
from ...ops.trees import key_of, map_leaves
from ...state.layout import KVPlace, Layout, RecurrentPlace
from ...state.program_state import Advance, ProgramState
from ..device_twins import DeviceStep, run_as_twin
from ..frame import angles_buffer
from . import launches
from .tables import TritonFrame

# Two sequences, and a row to spare. The first has a tentative token, and keeps two.
_TOKENS, _KEPT, _AHEAD = 4, 3, Ahead([1, 0, 0, 0], [1, 0, 0, 0])

_problems: dict[Hashable, str | None] = {}  # by device and kind of op


def rounds(op: ops.Op) -> bool:
    """To int8, float16 or TF32, where a last bit can move a value by a whole step."""
    multiplies = ops.Project, ops.ProjectHeads, ops.FloatProject, ops.GatedMlp, ops.RoutedExperts
    return isinstance(op, (*multiplies, ops.ExpertSlots, ops.WriteKV, ops.Attend))


class _WithoutKernels(DeviceStep):
    def linear(self, weight: PackedWeight, inputs: torch.Tensor) -> torch.Tensor:
        return multiply_stored(
            weight, torch.mul(*reference.round_inputs(weight, inputs)).flatten(1)
        )

    def look_up(self, table: PackedWeight, ids: torch.Tensor) -> torch.Tensor:
        return TorchOps().rows(table, ids)


class Trial:
    """An op on random rows and random stores of its own."""

    def __init__(self, op: ops.Op, device: torch.device) -> None:
        self._layout, self._device = Layout(device=device), device
        self._generator, self.op = torch.Generator().manual_seed(0), map_leaves(op, self._own_store)
        self._widths = {0: 16}
        for part in op.slices():
            end = max(part.starts) + part.size
            self._widths[part.buffer] = max(end, self._widths.get(part.buffer, 0))
        if isinstance(op, ops.Angles | ops.WriteKV) and op.rotary_table >= 0:
            size = op.destination.size if isinstance(op, ops.Angles) else op.keys.size // 2
            self._widths[angles_buffer(op.rotary_table)] = size
        self._past = self._long_enough()
        self._states = [self._state(self._past), self._state(2)]
        self.before = {buffer: self._random(_TOKENS, n) for buffer, n in self._widths.items()}
        self._make_choices()

    def _own_store(self, leaf: Any) -> Any:
        if isinstance(leaf, KVPlace):
            self._layout.cache_format = leaf.format
            return self._layout.add_kv(0, leaf.spec)
        return (
            self._layout.add_recurrent(0, leaf.spec) if isinstance(leaf, RecurrentPlace) else leaf
        )

    def _random(self, *shape: int) -> torch.Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        # An indexer's scores are then exact, so that no near tie can fall either way.
        return values.round() if isinstance(self.op, ops.ChooseKeys) else values

    def _long_enough(self) -> int:
        """For every lane, a window's end and a choice of keys. The step then crosses a page."""
        op, tokens = self.op, 0
        if isinstance(op, ops.ChooseKeys):
            tokens = 2 * op.destination.size * op.run
        elif isinstance(op, ops.Attend):
            chosen = op.chosen.size * op.chosen_run if op.chosen else 0
            tokens = max(launches.LANES * PAGE_TOKENS, min(op.attention.window, 4096), chosen)
        return tokens + -tokens % PAGE_TOKENS + PAGE_TOKENS - 2

    def _state(self, length: int) -> ProgramState:
        advance = Advance(state := ProgramState(self._layout), length + _TOKENS, 2)
        for pages in state.pools:
            sizes = pages.shape.sizes[: 1 if pages.shape.index_run else 2]
            fields = (self._random(advance.tokens, pages.shape.kv_heads, size) for size in sizes)
            pages.write(0, 0, *(field.to(self._device) for field in fields))
        for each in (advance.new.block, advance.new.log) if advance.new else ():
            each.copy_(self._random(*each.shape) / 4)
        state.recurrent, state.length = advance.new, length
        return state

    def _make_choices(self) -> None:
        """Fills in what an earlier op would have chosen."""
        op, positions = self.op, (self._past, self._past + 1, self._past + 2, 2)
        for row, position in enumerate(positions):
            if isinstance(op, ops.RoutedExperts | ops.ExpertSlots):
                part, count = op.routing.split(*[op.experts.per_token] * 2)[1], op.experts.count
            elif isinstance(op, ops.Attend) and op.chosen:
                part, count = op.chosen, (position + 1) // op.chosen_run
            else:
                return
            numbers = self._random(count).argsort()[: part.size]
            own = self.before[part.buffer][row, part.offset :][: part.size].fill_(torch.inf)
            own[: len(numbers)] = numbers.sort().values
            if isinstance(op, ops.ExpertSlots):  # some experts are elsewhere
                own[min(len(numbers), part.size - row % 2) :] = -1

    def results(self, by_kernels: bool) -> dict[Any, torch.Tensor]:
        """On the CPU: each buffer, and what was written to each sequence's stores."""
        op, (first, second) = self.op, copy.deepcopy(self._states)
        spans = [Span(Advance(first, 3, 1), 0, 3, 2), Span(Advance(second, 1), 0, 1, 1)]
        kept = _KEPT if isinstance(op, ops.Select) else None
        frame = TritonFrame(_TOKENS + 1, kept, self._widths, self._device, 3, self._past + _TOKENS)
        for buffer, rows in frame.first.buffers.items():
            rows.zero_()[:_TOKENS].copy_(self.before[buffer])
        last = op.table.rows - 1 if isinstance(op, ops.Embed) else 0
        frame.begin(spans, [last, 0, last // 2, last // 3], _AHEAD)
        if by_kernels:
            frame.upload()
            launches.launch_op(op, frame, frame.first)
        else:
            run_as_twin(op, frame, frame.first, _WithoutKernels)
        found: dict[Any, torch.Tensor] = {
            b: rows[:_TOKENS] for b, rows in frame.last.buffers.items()
        }
        for index, (advance, *_) in enumerate(spans):
            if advance.new:
                found |= {(index, "state"): advance.new.block, (index, "log"): advance.new.log}
            for pages in advance.state.pools:
                run = pages.shape.index_run
                for field in range(1 if run else 2):
                    held = pages.read(0, advance.past + advance.tokens, field)
                    found[index, field] = (
                        held[:, run - 1 :: run] if run else held[:, advance.past :]
                    )
        return {key: each.cpu().nan_to_num(torch.nan, posinf=-1) for key, each in found.items()}


def difference_from_twin(op: ops.Op, device: torch.device) -> float:
    """The largest relative error in anything that the op writes."""
    trial, errors = Trial(op, device), [torch.zeros(())]
    found = trial.results(by_kernels=True)
    for key, expected in trial.results(by_kernels=False).items():
        size = expected.norm()
        if key in trial.before and not isinstance(op, ops.Select):
            # Columns that it leaves alone must not hide an error, nor must a residual.
            change = expected - trial.before[key].nan_to_num(posinf=-1)
            size = min(change.norm(), expected[change != 0].norm()) + 1e-2 * size
        errors.append((found[key] - expected).norm() / (size + 1e-30))
    return float(torch.stack(errors).max())


def _find_problem(op: ops.Op, device: torch.device) -> str | None:
    try:
        with torch.device("cpu"):
            error = difference_from_twin(op, device)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # whatever a compiler or a driver may raise
        return f"{failure!r:.200}"
    return None if error < (1e-2 if rounds(op) else 1e-4) else f"it is off by {error:.2g}"


def _kind_of(leaf: Any) -> Hashable:
    if isinstance(leaf, PackedWeight):
        return leaf.format.name, leaf.input_order is None
    return (
        leaf.shape if isinstance(leaf, torch.Tensor) else (leaf.spec, getattr(leaf, "format", None))
    )


def may_use_kernels(op: ops.Op, device: torch.device, strict: bool) -> bool:
    """Says so, once, if they fail their check. With `strict`, it raises."""
    leaves: list[Any] = []
    key = device, key_of(op, lambda leaf: leaves.append(leaf) or _kind_of(leaf))  # type: ignore[func-returns-value]
    backends = {backend_of(leaf).name for leaf in leaves if isinstance(leaf, PackedWeight)}
    # A format that has failed its probe was reported then.
    if not launches.has_kernel(op) or backends - {"triton"}:
        return False
    is_new = key not in _problems
    if is_new:
        _problems[key] = _find_problem(op, device)
    if problem := _problems[key]:
        message = f"On {device}, the kernel of {type(op).__name__} failed its check ({problem})."
        if strict:
            raise RuntimeError(f'{message} Without "require", slower torch operations take over.')
        if is_new:
            warnings.warn(f"{message} Slower torch operations take over.", stacklevel=2)
    return problem is None
