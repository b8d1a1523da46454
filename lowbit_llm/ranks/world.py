"""The ranks of one model: their link, the messages that they exchange, and their failures."""

import ctypes
import json
import struct
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np
import xxhash

from ..kernels import structs
from ..kernels.library import call
from . import rendezvous, transports
from .rendezvous import RankError
from .transports import BOARD_BYTES, Network, SharedMemory

# A message's first round has one size: a hash of its topic, its length, and its first bytes.
_FIRST_BYTES = 48
_OPENING = struct.Struct(f"<QQ{_FIRST_BYTES}s")


class World:
    """Every rank must make the same calls in the same order. Messages are bytes or JSON."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size, self.timeout = rank, size, rendezvous.timeout_seconds()
        self.failure: BaseException | None = None
        self.lock, waiter = threading.RLock(), self._waiter()
        next(waiter)
        self._callback = ctypes.CFUNCTYPE(None)(waiter.__next__)
        self.link = structs.Link(board_floats=BOARD_BYTES // 4, rank=rank, ranks=size)
        self.link.wait = ctypes.cast(self._callback, ctypes.c_void_p)
        self._use(Network(rendezvous.new_group(rank, size)))
        if not rendezvous.machines_are_several(size):
            self._move_to_shared_memory()

    def __deepcopy__(self, memo: dict[int, Any]) -> "World":
        return self

    def __reduce__(self) -> Any:
        raise TypeError("A model with tp_plan cannot be pickled. Save it with save_low_bit.")

    @property
    def shares_memory(self) -> bool:
        return isinstance(self._transport, SharedMemory)

    def _use(self, transport: Network | SharedMemory) -> None:
        self._transport, arrivals = transport, transport.arrivals
        self.link.boards = transport.boards.ctypes.data
        self.link.arrivals = None if arrivals is None else arrivals.ctypes.data

    def _move_to_shared_memory(self) -> None:
        token = "" if self.rank else transports.create_shared_file(self.size)
        try:
            offers = self.all_values("shared memory", [token, transports.own_process()])
            try:
                shared = SharedMemory(offers[0][0], [each for _, each in offers], self.rank)
                problem = None
            except OSError as error:
                problem = str(error)
            problems = [each for each in self.all_values("mapping it", problem) if each]
        finally:
            transports.remove_shared_file(token)
        if not problems:
            self._transport.leave()
            self._use(shared)
        elif rendezvous.machines_are_several(self.size) is False:
            message = f"The ranks talk over sockets, which is slower, because {problems[0]}."
            warnings.warn(message, stacklevel=1)

    def _waiter(self) -> Iterator[None]:
        """A function would get a pending Ctrl-C before its `try`, and ctypes would drop that."""
        while True:
            try:
                while True:
                    yield
                    self._transport.wait(self.link, self.timeout)
            except GeneratorExit:
                return
            except BaseException as error:
                self.fail(error)

    def fail(self, error: BaseException) -> None:
        """For good, since this rank is out of step. The others are told."""
        if self.failure is None:
            self.failure, self.link.has_failed = error, 1
            self._transport.leave()

    @contextmanager
    def rounds(self) -> Iterator[None]:
        """Around whatever uses the link. Raises if that has failed, before or meanwhile."""
        with self.lock:
            if self.failure is not None:
                cause = str(self.failure) or type(self.failure).__name__
                raise RankError(f"The ranks are out of step, and must be restarted. {cause}")
            first = self.link.round
            try:
                yield
                if self.failure is None:
                    self._transport.check()
            except BaseException as error:
                # Before its first round, a step refuses bad input on all ranks alike.
                if self.link.round == first and isinstance(error, ValueError | IndexError):
                    raise
                self.fail(error)
            if self.failure is not None:
                raise self.failure

    def _concatenate(self, own: bytes, lengths: Sequence[int]) -> list[bytes]:
        ends = list(accumulate(lengths))
        whole, start = bytearray(), ends[self.rank] - len(own)
        while (done := len(whole)) < ends[-1]:
            board = self._transport.boards[self.link.round % 2, : ends[-1] - done]
            part = own[max(0, done - start) : max(0, done + len(board) - start)]
            board[max(0, start - done) :][: len(part)] = np.frombuffer(part, np.uint8)
            call("lowbit_meet", self.link, -(-len(board) // 4))
            if self.failure is not None:
                raise self.failure
            whole += board.data
        return [bytes(whole[end - size : end]) for end, size in zip(ends, lengths, strict=True)]

    def exchange(self, topic: str, message: bytes = b"") -> list[bytes]:
        """Every rank's message. If their topics differ, all raise ValueError and stay in step."""
        own = xxhash.xxh3_64_intdigest(topic.encode()), len(message), message[:_FIRST_BYTES]
        with self.rounds():
            openings = self._concatenate(_OPENING.pack(*own), [_OPENING.size] * self.size)
            topics, lengths, firsts = zip(*map(_OPENING.unpack, openings), strict=True)
            if len(set(topics)) == 1:
                left = [max(0, length - _FIRST_BYTES) for length in lengths]
                rests = self._concatenate(message[_FIRST_BYTES:], left)
                return [(a + b)[:n] for a, b, n in zip(firsts, rests, lengths, strict=True)]
        other = next(rank for rank, each in enumerate(topics) if each != own[0])
        raise ValueError(
            f"Rank {self.rank} has come to {topic}, and rank {other} to something else. Every rank "
            "must make the same calls, with the same inputs, options and adapters."
        )

    def all_values(self, topic: str, value: Any) -> list[Any]:
        return list(map(json.loads, self.exchange(topic, json.dumps(value).encode())))
