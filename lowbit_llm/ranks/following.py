"""For a server: rank 0 alone runs the Python, and sends each step to ranks that follow it.

Followers know no sequences. They keep a page or a recurrent state for each that rank 0 has, under a
number, and are told when rank 0 copies or frees one. So they follow forks, rewinds and snapshots.
"""

import json
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import torch

from ..generation.runtime import runtime_of
from ..kernels import pages as page_memory
from ..kernels.pages import Pages
from ..kernels.recycling import recycled_bytes
from ..kernels.structs import PAGE_TOKENS
from ..models.text_model import fused_text_model
from ..ops.program import Ahead, RotaryTables, Span
from ..state.layout import Layout
from ..state.program_state import Advance, ProgramState
from .model import decoder_of, head_of
from .program import Ranks, SplitProgram, Step
from .rendezvous import RankError
from .world import World

_TOPIC = "rank 0's next step"
_SECONDS_BETWEEN_BEATS = 1.0


def _ranks_of(model: Any) -> Ranks:
    assert isinstance(ranks := runtime_of(model).ranks, Ranks)
    return ranks


class _Leader:
    def __init__(self, world: World) -> None:
        self._world, self._serials = world, count()
        self._numbers: dict[int, int] = {}  # by the id of a page, or of a recurrent state's block
        # Since the last message: a number to free, or a number and that of its copy.
        self._events: deque[list[int]] = deque()

    def _forget(self, key: int) -> None:
        self._events.append([self._numbers.pop(key)])

    def _number(self, tensor: torch.Tensor, may_be_new: bool) -> int:
        if id(tensor) not in self._numbers:
            if not may_be_new:
                raise ValueError("With several ranks, a cache must come from their own steps.")
            self._numbers[id(tensor)] = next(self._serials)
            weakref.finalize(tensor, self._forget, id(tensor))
        return self._numbers[id(tensor)]

    def note_copy(self, page: torch.Tensor, copy: torch.Tensor) -> None:
        if id(page) in self._numbers:
            self._events.append([self._numbers[id(page)], self._number(copy, True)])

    def _describe(self, span: Span) -> list[Any]:
        advance, old = span.advance, span.advance.state.recurrent
        pools = [
            [
                None if page is None else self._number(page, index * PAGE_TOKENS >= advance.past)
                for index, page in enumerate(pages.pages)
            ]
            for pages in advance.state.pools
        ]
        recurrent = old and [self._number(old.block, False), len(old.log)]
        new = advance.new and self._number(advance.new.block, True)
        return [pools, recurrent, new, advance.past, advance.tokens, advance.tentative, *span[1:]]

    def send(self, record: dict[str, Any], tensors: Sequence[torch.Tensor] = ()) -> None:
        with self._world.lock:
            events = [self._events.popleft() for _ in range(len(self._events))]
            head = json.dumps(record | {"events": events, "shapes": [t.shape for t in tensors]})
            numbers = (each.detach().contiguous().numpy().data for each in tensors)
            self._world.exchange(_TOPIC, b"".join([head.encode(), b"\n", *numbers]))

    def send_step(self, program: SplitProgram, step: Step) -> None:
        if any(span.advance.state.layout != program.layout for span in step.spans):
            raise ValueError("the cache does not belong to these layers")
        inputs = {"hidden": None if program.takes_ids else step.hidden, "side": step.side}
        given = {name: rows for name, rows in inputs.items() if rows is not None}
        record = {"program": program.names, "spans": list(map(self._describe, step.spans))}
        record |= {"ids": list(step.token_ids), "ahead": step.ahead, "inputs": list(given)}  # type: ignore[dict-item]
        self.send(record, [*given.values(), *step.rotary_rows()])


@contextmanager
def leading(model: Any, on_failure: Callable[[], None]) -> Iterator[None]:
    """For rank 0. If a rank is lost, a thread calls `on_failure`, and the block's end raises."""
    ranks = _ranks_of(model)
    leader, world, has_ended = _Leader(ranks.world), ranks.world, threading.Event()

    def beat() -> None:
        """While no step runs, this shows each side that the other is alive."""
        try:
            while not has_ended.wait(min(_SECONDS_BETWEEN_BEATS, world.timeout / 4)):
                leader.send({})
        except Exception as error:
            world.fail(error)
            on_failure()

    ranks.send_step, heart = leader.send_step, threading.Thread(target=beat, name="ranks")
    page_memory.copy_listeners.append(leader.note_copy)
    heart.start()
    try:
        yield
    finally:
        has_ended.set()
        heart.join()
        page_memory.copy_listeners.remove(leader.note_copy)
        failure = world.failure
        with suppress(RankError):
            leader.send({"end": True})
        if failure is not None:
            raise failure


class _ReservedPages(Pages):
    """Rank 0 has added or copied those that the step writes to."""

    def reserve(self, past: int, tokens: int, window: int) -> None:
        if not self.holds_window(past, window) or past + tokens > len(self.pages) * PAGE_TOKENS:
            raise RankError("Rank 0 has sent a step without its pages.")


class _Follower:
    def __init__(self, model: Any) -> None:
        self._ranks, self._plan = _ranks_of(model), decoder_of(model).fusion_plan()
        fused_text_model(model)  # which adds the embedding and the head to the plan's segments
        self._programs: dict[tuple[str, ...], SplitProgram] = {}
        if (head := head_of(model)) is not None:
            self._programs[tuple(head.split_program().names)] = head.split_program()
        self.held: dict[int, Any] = {}  # pages and Recurrents, by number

    def _program(self, names: tuple[str, ...]) -> SplitProgram:
        if names not in self._programs:
            plan = self._plan
            if not plan.split_segments.keys() >= set(names):
                raise RankError("Rank 0 has changed its model, which the other ranks cannot do.")
            segments = [plan.split_segments[name] for name in names]
            self._programs[names] = SplitProgram(
                segments, plan.layout, plan.side_width, self._ranks
            )
        return self._programs[names]

    def _span(self, layout: Layout, described: list[Any]) -> Span:
        pools, old, new, past, tokens, tentative, *bounds = described
        state, held = ProgramState(layout), self.held
        state.length, state.pools = past, []
        for shape, numbers in zip(layout.pools.values(), pools, strict=True):
            for number in set(numbers) - held.keys() - {None}:
                held[number] = recycled_bytes(shape.nbytes)
            state.pools.append(_ReservedPages(shape, list(map(held.get, numbers))))
        if old is not None:
            state.recurrent = held[old[0]].without_last(len(held[old[0]].log) - old[1])
        advance = Advance(state, tokens, tentative)
        if new is not None:
            advance.new = held.setdefault(new, advance.new)
        return Span(advance, *bounds)

    def apply(self, events: list[list[int]]) -> None:
        for number, *copy in events:
            if not copy:
                self.held.pop(number, None)
            elif (page := self.held.get(number)) is not None:
                self.held[copy[0]] = recycled_bytes(len(page)).copy_(page)

    def run(self, record: dict[str, Any], numbers: bytes) -> None:
        program, shapes = self._program(tuple(record["program"])), record["shapes"]
        # torch takes no empty buffer.
        floats = torch.frombuffer(bytearray(numbers + bytes(4)), dtype=torch.float32)[:-1]
        parts = floats.split(list(map(math.prod, shapes))) if shapes else ()
        tensors = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        inputs = {name: tensors.pop(0) for name in record["inputs"]}
        rotary = RotaryTables(list(zip(tensors[::2], tensors[1::2], strict=True)))
        spans = [self._span(program.layout, each) for each in record["spans"]]
        ahead = record["ahead"] and Ahead(*record["ahead"])
        try:
            program.run_announced(Step(spans, rotary, 0, record["ids"], ahead=ahead, **inputs))
        except (ValueError, IndexError):
            if self._ranks.world.failure is not None:
                raise
            # Rank 0 has refused the same step, and tells its caller.


@torch.no_grad()
def follow(model: Any) -> None:
    """For the other ranks. Returns when rank 0 leaves `leading`."""
    world, follower = _ranks_of(model).world, _Follower(model)
    try:
        while True:
            head, _, numbers = world.exchange(_TOPIC)[0].partition(b"\n")
            record = json.loads(head)
            follower.apply(record["events"])
            if "end" in record:
                return
            if "program" in record:
                follower.run(record, numbers)
    except BaseException as error:
        world.fail(error)
        raise
