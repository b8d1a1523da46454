"""What carries a link's rounds: gloo between machines, and shared memory within one."""

import mmap
import os
import re
import secrets
import tempfile
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist

from ..kernels.structs import ARRIVAL_STRIDE
from .rendezvous import RankError

# Each of the two. It must hold one token's logits.
BOARD_BYTES = 4 << 20
_SECONDS_BETWEEN_CHECKS = 0.05
_SHORTEST_SLEEP, _LONGEST_SLEEP = 2e-5, 5e-3


class Network:
    """Each rank fills its parts of a board of zeros, so the sum of the bits is the whole board."""

    arrivals = None

    def __init__(self, group: Any) -> None:
        self._group, self.boards = group, np.zeros((2, BOARD_BYTES), np.uint8)
        self._words, self._used_before = torch.from_numpy(self.boards.view(np.int32)), 0

    def wait(self, link: Any, timeout: float) -> None:
        options = dist.AllreduceOptions()
        options.timeout = timedelta(seconds=timeout)
        used = self._words[(link.round - 1) % 2, : link.used_floats]
        try:
            self._group.allreduce([used], options).wait()
        except RuntimeError as error:
            raise RankError(
                f"Another rank has ended, or has not answered for {timeout:g} seconds "
                f"(LOWBIT_RANK_TIMEOUT): {str(error).splitlines()[0]}"
            ) from None
        self.boards[link.round % 2, : 4 * self._used_before] = 0
        self._used_before = link.used_floats

    def check(self) -> None:
        """A rank that has left is noticed in the next round."""

    def leave(self) -> None:
        group, self._group = self._group, None
        with suppress(ValueError, AssertionError):  # the program has destroyed all groups
            dist.destroy_process_group(group)


def _path_of(token: str) -> Path:
    if not re.fullmatch("[0-9a-f]{32}", token):
        raise FileNotFoundError("rank 0 could not create shared memory")
    folder = "/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir()
    return Path(folder, f"lowbit-ranks-{token}")


def _signal_bytes(ranks: int) -> int:
    return 8 * ARRIVAL_STRIDE * ranks


def create_shared_file(ranks: int) -> str:
    """Gives a token for it, or "". It is written whole, so that a full disk shows now."""
    token = secrets.token_hex(16)
    try:
        with open(_path_of(token), "xb", opener=partial(os.open, mode=0o600)) as file:
            file.write(bytes(2 * BOARD_BYTES + _signal_bytes(ranks)))
    except OSError:
        remove_shared_file(token)
        return ""
    return token


def remove_shared_file(token: str) -> None:
    with suppress(OSError):
        _path_of(token).unlink()


def own_process() -> list[float]:
    return [os.getpid(), psutil.Process().create_time()]


class SharedMemory:
    """The native library waits for a few milliseconds by itself, and then calls `wait`."""

    def __init__(self, token: str, processes: list[list[float]], rank: int) -> None:
        """Raises OSError unless the file, and each rank's `own_process`, are on this machine."""
        try:
            self._processes = [psutil.Process(int(pid)) for pid, _ in processes]
            for process, (_, started) in zip(self._processes, processes, strict=True):
                if abs(process.create_time() - started) > 2:
                    raise psutil.NoSuchProcess(process.pid)
        except psutil.Error:
            raise ProcessLookupError("the ranks cannot see each other's processes") from None
        with _path_of(token).open("r+b") as file:
            size = 2 * BOARD_BYTES + _signal_bytes(len(processes))
            memory = np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
        self.boards = memory[: 2 * BOARD_BYTES].reshape(2, -1)
        signals = memory[2 * BOARD_BYTES :].view(np.int64).reshape(-1, ARRIVAL_STRIDE)
        self.arrivals, self._has_left, self._rank = signals[:, 0], signals[:, 1], rank
        self._round, self._waited, self._checked, self._woke = -1, 0.0, 0.0, 0.0

    def _has_ended(self, rank: int) -> bool:
        process = self._processes[rank]
        with suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    def wait(self, link: Any, timeout: float) -> None:
        now = time.monotonic()
        if self._round != link.round:
            self._round, self._waited, self._checked, self._woke = link.round, 0.0, 0.0, now
        # Time in which this process was suspended does not count against the others.
        self._waited, self._woke = self._waited + min(now - self._woke, 1), now
        if self._waited > self._checked + _SECONDS_BETWEEN_CHECKS:
            self._checked = self._waited
            for rank in range(link.ranks):
                if self._has_ended(rank) and self.arrivals[rank] < link.round:
                    raise RankError(f"Rank {rank} has ended. Its own output may say why.")
            late = np.flatnonzero(self.arrivals < link.round)
            if self._waited > timeout and len(late):
                raise RankError(
                    f"Rank {late[0]} has not answered for {timeout:g} seconds. Every rank must "
                    "make the same calls. If it is only slow, raise LOWBIT_RANK_TIMEOUT."
                )
            self.check()
        time.sleep(min(max(self._waited / 32, _SHORTEST_SLEEP), _LONGEST_SLEEP))

    def check(self) -> None:
        if any(left := self._has_left.tolist()):
            raise RankError(f"Rank {left.index(1)} has failed. Its own output may say why.")

    def leave(self) -> None:
        self._has_left[self._rank] = 1
