"""A rank's programs, and how the ranks make sure that they run the same step."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import xxhash

from ..ops import definitions as ops
from ..ops.lowering import HOST, Segment
from ..ops.native import NativeProgram
from ..ops.operands import Linear
from ..ops.program import Ahead, RotaryTables, Span
from ..state.layout import Layout
from .split import OwnStores, split_ops
from .world import World

Value = TypeVar("Value")


class Step(NamedTuple):
    """The arguments of a program's `run`."""

    spans: Sequence[Span]
    rotary: RotaryTables
    first_rotary_row: int = 0
    token_ids: Sequence[int] = ()
    hidden: torch.Tensor | None = None
    side: torch.Tensor | None = None
    ahead: Ahead | None = None

    def rotary_rows(self) -> list[torch.Tensor]:
        """The cosines and sines of each table in turn, for these tokens."""
        rows = self.first_rotary_row, sum(span.end - span.start for span in self.spans)
        return [each[rows[0] : sum(rows)] for pair in self.rotary.tables for each in pair]


def _digest(description: object, tensors: Sequence[torch.Tensor]) -> str:
    digest = xxhash.xxh3_64(repr(description).encode())
    for tensor in tensors:
        digest.update(tensor.detach().contiguous().numpy().data)
    return digest.hexdigest()


def _name_of(place: object, whole: Sequence[ops.Op]) -> str:
    """The same on ranks that have the same ops and adapters."""
    values = [value for op in whole for value in vars(op).values()]
    values += [each for value in values if isinstance(value, tuple) for each in value]
    adapters = [t for each in values if isinstance(each, Linear) for t in each.lora or ()]
    return _digest([place, [(type(op).__name__, op.slices()) for op in whole]], adapters)


class Ranks:
    """What a split model keeps. By default all ranks run the same Python, and only compare."""

    def __init__(self, world: World) -> None:
        self.world, self.size = world, world.size
        # Where only rank 0 runs the Python, this sends each step to the others.
        self.send_step: Callable[[SplitProgram, Step], None] | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ranks":
        return self

    def agreed_bytes(self, topic: str, own: bytes) -> bytes:
        if self.send_step:
            return own
        return self.world.exchange(topic, b"" if self.world.rank else own)[0]

    def agreed(self, topic: str, own: Value) -> Value:
        return json.loads(self.agreed_bytes(topic, json.dumps(own).encode()))  # type: ignore[no-any-return]


class SplitSegment(Segment):
    def __init__(
        self, whole: Segment, world: World, place: Any = None, stores: OwnStores | None = None
    ) -> None:
        """`place` tells it from others with such ops. For a layer it is the index."""
        if whole.site != HOST:
            raise ValueError(f"ranks run on CPUs only, and it is on {whole.site.device}")
        own = split_ops(whole.ops, world.link)
        super().__init__([stores.place(place, op) for op in own] if stores else own)
        self.buffer_widths |= whole.buffer_widths
        self.name = _name_of(place, whole.ops)


class SplitProgram(NativeProgram):
    def __init__(
        self, segments: Sequence[SplitSegment], layout: Layout, side_width: int, ranks: Ranks
    ) -> None:
        super().__init__(segments, layout, side_width)
        self.layout, self.names, self._ranks = layout, [each.name for each in segments], ranks
        self.takes_ids = isinstance(segments[0].ops[0], ops.Embed)

    def _compare(self, step: Step) -> None:
        spans = [(s.advance.past, s.advance.tentative, s.start, s.end, s.keep) for s in step.spans]
        inputs = [] if self.takes_ids or step.hidden is None else [step.hidden]
        described = self.names, spans, list(step.token_ids), step.ahead
        tokens = sum(span.end - span.start for span in step.spans)
        digest = _digest(described, inputs + step.rotary_rows())
        self._ranks.world.exchange(f"a step of {tokens} tokens (digest {digest})")

    def run(self, *args: Any, **kwargs: Any) -> torch.Tensor | None:
        step, ranks = Step(*args, **kwargs), self._ranks
        with ranks.world.lock:
            if ranks.send_step:
                ranks.send_step(self, step)
            else:
                self._compare(step)
            return self.run_announced(step)

    def run_announced(self, step: Step) -> torch.Tensor | None:
        with self._ranks.world.rounds():
            return super().run(*step)
