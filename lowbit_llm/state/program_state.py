"""A sequence's state as the ops keep it: pages of keys and values, and a recurrent block."""

import copy
from typing import Any, NamedTuple

import torch

from ..kernels import structs
from ..kernels.chunks import MOE_CHUNK_TOKENS
from ..kernels.pages import CPU, Pages, new_bytes
from ..kernels.structs import PAGE_TOKENS
from .layout import Layout, RecurrentPlace
from .sequence import SequenceState

# A sliding layer keeps this much before its window, for drafts and for short edits.
_TOKENS_BEFORE_WINDOW = 256
_MOST_SNAPSHOTS = 8


class Recurrent(NamedTuple):
    """Nothing writes to these tensors again, so forks and snapshots share them."""

    block: torch.Tensor  # the state before the logged tokens
    log: torch.Tensor  # [the last tokens, which can still be taken back, floats]
    others: tuple["Recurrent", ...] = ()  # those on further devices

    def on(self, device: torch.device) -> "Recurrent":
        return next(each for each in (self, *self.others) if each.block.device == device)

    def without_last(self, tokens: int) -> "Recurrent":
        kept, others = len(self.log) - tokens, (each.without_last(tokens) for each in self.others)
        # An empty view would keep the whole log alive.
        return Recurrent(self.block, self.log[:kept] if kept else self.log[:0].clone(), (*others,))


class Snapshot(NamedTuple):
    """What later tokens destroy. Full attention needs no part in it."""

    windows: dict[int, Pages]  # by pool
    recurrent: Recurrent | None


class ProgramState(SequenceState):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout, self.length = layout, 0
        self.pools = [Pages(shape, (), spec.device) for spec, shape in layout.pools.items()]
        self.windows = {pool: spec.window for pool, spec in enumerate(layout.pools) if spec.window}
        self.recurrent: Recurrent | None = None  # until the first token
        self.snapshots: dict[int, Snapshot] = {}  # by length
        # Whether sliding layers drop what lies behind their window. A cache that users can crop
        # keeps all.
        self.frees_past = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "ProgramState":
        twin = object.__new__(ProgramState)
        vars(twin).update(vars(self))
        twin.tokens, twin.snapshots = list(self.tokens), dict(self.snapshots)
        twin.pools = [pages.fork() for pages in self.pools]
        return twin

    def __getstate__(self) -> dict[str, Any]:
        # Copies, because torch.multiprocessing moves what it sends to shared memory.
        return vars(self) | {"recurrent": copy.deepcopy(self.recurrent), "snapshots": {}}

    @property
    def is_recurrent(self) -> bool:
        return bool(self.layout.recurrent)

    def _can_cut(self, length: int) -> bool:
        """Whether it can go back to `length` without a snapshot."""
        if self.recurrent is not None and length < self.length - len(self.recurrent.log):
            return False
        return all(
            self.pools[pool].holds_window(length, size) for pool, size in self.windows.items()
        )

    def reachable(self, length: int) -> int:
        if length >= self.length or self._can_cut(length):
            return min(length, self.length)
        return max((each for each in self.snapshots if each <= length), default=0)

    def _as_at(self, length: int) -> Snapshot:
        """For a length that it can cut to."""
        windows = {pool: self.pools[pool].fork() for pool in self.windows}
        for pool, pages in windows.items():
            pages.truncate(length)
            pages.release_before(length - self.windows[pool])
        return Snapshot(
            windows, self.recurrent and self.recurrent.without_last(self.length - length)
        )

    def rewind(self, length: int) -> int:
        length = self.reachable(length)
        del self.tokens[length:]
        if length == self.length:
            return length
        if length == 0:
            self.recurrent, self.is_past_rope_boundary = None, False
        elif self._can_cut(length):
            self.recurrent = self.recurrent and self.recurrent.without_last(self.length - length)
        else:
            windows, self.recurrent = self.snapshots[length]
            for pool, pages in windows.items():
                self.pools[pool] = pages.fork()
        self.length = length
        self.snapshots = {at: each for at, each in self.snapshots.items() if at <= length}
        for pages in self.pools:
            pages.truncate(length)
        return length

    def take_snapshot(self, length: int) -> None:
        """Makes `length` reachable for good, if it is reachable now."""
        is_lossy = self.is_recurrent or (self.windows and self.frees_past)
        if not is_lossy or not 0 < length <= self.length or not self._can_cut(length):
            return
        self.snapshots[length] = self._as_at(length)
        if len(self.snapshots) > _MOST_SNAPSHOTS:
            # The first is often the system prompt. Of the others, old ones may lie further apart.
            at = sorted(self.snapshots)
            gaps = {
                at[i]: (at[i + 1] - at[i - 1]) / (at[-1] - at[i - 1]) for i in range(1, len(at) - 1)
            }
            del self.snapshots[min(gaps, key=gaps.__getitem__)]

    def drop_snapshots(self) -> None:
        self.snapshots = {}

    def free_behind_windows(self) -> None:
        for pool, window in self.windows.items() if self.frees_past else ():
            self.pools[pool].release_before(self.length - window - _TOKENS_BEFORE_WINDOW)

    def nbytes(self, length: int) -> int:
        total = 2 * 4 * self.layout.state_floats  # a step reads one block and writes another
        for spec, shape in self.layout.pools.items():
            most = spec.window + _TOKENS_BEFORE_WINDOW + MOE_CHUNK_TOKENS + PAGE_TOKENS
            tokens = min(length, most) if spec.window and self.frees_past else length
            total += -(-tokens // PAGE_TOKENS) * shape.nbytes
        return total

    def snapshot_bytes(self) -> int:
        held: dict[int, int] = {}
        for windows, recurrent in self.snapshots.values():
            for part in (recurrent, *recurrent.others) if recurrent else ():
                held |= {id(tensor): tensor.nbytes for tensor in (part.block, part.log)}
            for pool, pages in windows.items():
                left_behind = pages.pages[: self.pools[pool].released]
                held |= {id(page): page.nbytes for page in left_behind if page is not None}
        return sum(held.values())

    def read_recurrent(self, place: RecurrentPlace) -> torch.Tensor:
        """A copy in transformers' layout."""
        block, log, _ = (self.recurrent or empty_recurrent(self.layout)).on(place.device)
        return place.spec.unpack(place.state_in(block), place.log_in(log)).clone()


def _new_recurrent(layout: Layout, logged: int) -> Recurrent:
    first, *others = (
        Recurrent(
            new_bytes(4 * state_floats, device).view(torch.float32),
            torch.empty(logged, log_floats, dtype=torch.float32, device=device),
        )
        for device, (state_floats, log_floats) in layout.blocks.items()
    )
    return Recurrent(first.block, first.log, (*others,))


def empty_recurrent(layout: Layout, logged: int = 0) -> Recurrent:
    empty = _new_recurrent(layout, logged)
    for part in (empty, *empty.others):
        part.block.zero_()
    return empty


class Advance:
    """Room for a sequence's next tokens. Until `commit`, its state is as it was.

    The last `tentative` tokens can be taken back afterwards, even by recurrent layers.
    """

    def __init__(self, state: ProgramState, tokens: int, tentative: int = 0) -> None:
        if not 0 <= tentative <= tokens:
            raise ValueError(f"{tentative} of {tokens} tokens cannot be tentative")
        self.state, self.past, self.tokens, self.tentative = state, state.length, tokens, 0
        for pool, pages in enumerate(state.pools):
            pages.reserve(self.past, tokens, state.windows.get(pool, 0))
        self._old = self.new = None
        if state.is_recurrent and tokens:
            self._old, self.tentative = state.recurrent or empty_recurrent(state.layout), tentative
            self.new = _new_recurrent(state.layout, tentative)

    def check_part(self, start: int, end: int, keep: int) -> None:
        is_last = end == self.tokens
        cuts_tentative = (
            end - start < self.tentative if is_last else end > self.tokens - self.tentative
        )
        if not 0 <= start < end <= self.tokens or not 0 <= keep <= end - start or cuts_tentative:
            raise ValueError(f"tokens {start} to {end} are no part of this step")

    def before(self, start: int, device: torch.device) -> Recurrent:
        """The recurrent state that the tokens from `start` go on from."""
        assert self._old is not None and self.new is not None
        old = self._old.on(device)
        return Recurrent(self.new.on(device).block, old.log[:0]) if start else old

    def describe(
        self,
        sequence: structs.Sequence,
        start: int,
        end: int,
        keep: int,
        device: torch.device = CPU,
    ) -> None:
        """Fills in the struct for tokens [start, end). Each op must be given the parts in order."""
        self.check_part(start, end, keep)
        for pool, pages in enumerate(p for p in self.state.pools if p.device == device):
            sequence.pages[pool] = pages.table_address
        sequence.past, sequence.tokens, sequence.keep = self.past + start, end - start, keep
        if self.new is not None and device in self.state.layout.blocks:
            old, new = self.before(start, device), self.new.on(device)
            sequence.recurrence = structs.Recurrence(
                state=old.block.data_ptr(),
                log=old.log.data_ptr(),
                new_state=new.block.data_ptr(),
                new_log=new.log.data_ptr(),
                logged=len(old.log),
                tentative=self.tentative * (end == self.tokens),
                log_width=self.state.layout.blocks[device][1],
            )

    def commit(self) -> None:
        state = self.state
        state.recurrent, state.length = self.new or state.recurrent, self.past + self.tokens
