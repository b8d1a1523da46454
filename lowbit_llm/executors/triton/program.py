"""Runs ops by their Triton kernels. Most steps replay a graph of all their launches."""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import groupby

import torch
from triton import next_power_of_2

from ...devices.triton_backend import made_current
from ...kernels.chunks import MOE_CHUNK_TOKENS
from ...ops import definitions as ops
from ...ops.lowering import Segment
from ...ops.program import Span
from ...state.layout import Layout
from ..device_program import DeviceProgram, plain_arithmetic
from ..frame import Frame, Rows
from ..hybrid import HostOp
from .launches import launch_op
from .self_check import may_use_kernels
from .tables import TritonFrame

# Up to so many tokens, a graph serves any step. Beyond, it serves a chunk of one prompt.
_MOST_TOKENS_OF_ANY_STEP, _CHUNK_STEP = 64, 128
_LEAST_LONGEST = 4096
_READ_TABLES = (*ops.STATEFUL, ops.Embed, ops.Attend, ops.RoutedExperts, HostOp, ops.Select)

Task = Callable[[], None]


class _KeptFrame(TritonFrame):
    """Its first step compiles the kernels. Its second captures them, and the others replay."""

    has_run = False
    replays: list[Task] | None = None


class TritonProgram(DeviceProgram):
    def __init__(
        self, segments: Sequence[Segment], layout: Layout, side_width: int = 0, strict: bool = False
    ) -> None:
        super().__init__(segments, layout, side_width)
        self._strict, self._all_ops = strict, [op for each in segments for op in each.ops]
        self._reads_tables = any(isinstance(op, _READ_TABLES) for op in self._all_ops)
        self._has_indexer = any(isinstance(op, ops.ChooseKeys) for op in self._all_ops)
        # Such as torch.cuda.CUDAGraph or torch.xpu.XPUGraph. A lone layer is not worth one.
        self._module = torch.get_device_module(self.device)
        name = f"{self.device.type.upper()}Graph"
        self._graph_class = getattr(self._module, name, None) if len(segments) > 1 else None
        self._frames: dict[tuple[int, ...], _KeptFrame] = {}

    @cached_property
    def _pool(self) -> object:
        return self._module.graph_pool_handle()

    @cached_property
    def _without_kernels(self) -> set[ops.Op]:
        with made_current(self.device), plain_arithmetic(self.device):
            return {
                op for op in self._all_ops if not may_use_kernels(op, self.device, self._strict)
            }

    def _runs_in_python(self, op: ops.Op) -> bool:
        return op in self._without_kernels

    def _run_once(self, op: ops.Op, frame: Frame, rows: Rows) -> None:
        assert isinstance(frame, TritonFrame)
        if may_use_kernels(op, self.device, self._strict):
            launch_op(op, frame, rows)
        else:
            super()._run_once(op, frame, rows)

    def runs_on(self) -> str:
        kinds = {type(op) for op in self._without_kernels if not isinstance(op, HostOp)}
        twins = ", ".join(sorted(kind.__name__ for kind in kinds))
        return f"in Triton on {self.device}" + (f", with {twins} in torch" if twins else "")

    def _frame_for(
        self, spans: Sequence[Span], tokens: int, kept: int, widths: dict[int, int]
    ) -> Frame:
        longest = max(span.advance.past + span.end for span in spans) if self._has_indexer else 0
        room = self._room_in_a_graph(tokens, kept, len(spans))
        if room is None:
            kept_rows = kept if self.selects else None
            return TritonFrame(tokens, kept_rows, widths, self.device, len(spans), longest)
        (bucket, sequences), frame = room, self._frames.get(key := (*room, *widths.values()))
        if frame is None or frame.longest < longest:
            kept_rows = sequences if self.selects else None
            longest = max(2 * longest, _LEAST_LONGEST)
            frame = _KeptFrame(bucket, kept_rows, widths, self.device, sequences, longest)
            self._frames[key] = frame
        return frame

    def _room_in_a_graph(self, tokens: int, kept: int, sequences: int) -> tuple[int, int] | None:
        """For tokens, and for sequences or kept tokens. None if the step is not worth a graph."""
        if self._graph_class is None:
            return None
        if tokens <= _MOST_TOKENS_OF_ANY_STEP:
            return next_power_of_2(tokens), next_power_of_2(tokens)
        is_chunk = sequences == 1 and kept <= 1 and tokens <= MOE_CHUNK_TOKENS
        if is_chunk and not self._without_kernels and not self._has_indexer:
            return tokens + -tokens % _CHUNK_STEP, 1
        return None

    def _tasks(self, frame: TritonFrame, wrap: Callable[[Task], Task]) -> list[Task]:
        """Each run of ops that have kernels is one task, which `wrap` may replace."""

        def launch_all(run: list[tuple[ops.Op, Rows]]) -> None:
            for op, rows in run:
                launch_op(op, frame, rows)

        tasks: list[Task] = []
        pairs = (pair for pair in self._ops_in(frame) if pair[1].count)
        for in_python, run in groupby(pairs, lambda pair: self._runs_in_python(pair[0])):
            if in_python:
                tasks += [partial(self._run_in_python, op, frame, rows) for op, rows in run]
            else:
                tasks.append(wrap(partial(launch_all, list(run))))
        return tasks

    def _capture(self, frame: TritonFrame) -> list[Task] | None:
        """Nothing runs meanwhile. All of a program's graphs share their working memory."""
        options = {"pool": self._pool}
        if self.device.type == "cuda":
            options["capture_error_mode"] = "thread_local"  # a server's other threads go on

        def captured(task: Task) -> Task:
            assert self._graph_class is not None
            # The default stream for captures belongs to whichever device captured first.
            with self._module.graph(
                graph := self._graph_class(), stream=self._module.Stream(), **options
            ):
                task()
            self._last_graph = graph  # torch refuses a pool whose graphs have all gone
            return graph.replay  # type: ignore[no-any-return]

        try:
            # torch keeps tensors of its own for all captures, which others must be able to write.
            with torch.inference_mode(False):
                return self._tasks(frame, captured)
        except RuntimeError as error:
            message = f"On {self.device}, a graph could not be captured ({error!r:.200})."
            if self._strict:
                raise RuntimeError(f'{message} Without "require", decoding goes on.') from error
            warnings.warn(f"{message} Kernels are launched one by one, more slowly.", stacklevel=2)
            self._graph_class = None
            return None

    def _execute(self, frame: Frame) -> None:
        assert isinstance(frame, TritonFrame)
        with made_current(self.device):
            if self._reads_tables:
                frame.upload()
            replays = None
            if isinstance(frame, _KeptFrame):
                if frame.has_run and frame.replays is None:
                    frame.replays = self._capture(frame)
                replays = frame.replays
            for task in replays or self._tasks(frame, lambda task: task):
                task()
            if isinstance(frame, _KeptFrame):
                frame.has_run = True
