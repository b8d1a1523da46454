"""Measures what this machine can do at best, to set the kernels' speed against."""

import ctypes
import time
from collections.abc import Callable

from .library import call
from .memory import allocate_bytes


def _best_seconds(run: Callable[[], None], rounds: int = 5) -> float:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def read_bandwidth(size: int = 1 << 30) -> float:
    """Bytes per second that the threads read, with prefetch, from a buffer of this size."""
    data = allocate_bytes(size).fill_(1)
    return size / _best_seconds(lambda: call("lowbit_read_memory", data.data_ptr(), size))


def multiply_peak() -> float:
    """int8 multiply-adds per second from registers, with the active instruction set."""
    count = ctypes.c_int64()
    seconds = _best_seconds(lambda: call("lowbit_multiply_peak", 10_000_000, ctypes.byref(count)))
    return count.value / seconds
