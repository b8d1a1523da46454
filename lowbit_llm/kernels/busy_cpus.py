"""How many of this process's CPUs other processes have lately left alone."""

import math
import os
import time
from typing import NamedTuple

import psutil

# The system counts CPU time in hundredths of a second, so a shorter span would mostly show noise.
_SPAN_SECONDS = 0.2


class _Reading(NamedTuple):
    at: float
    cpus: frozenset[int]
    own_seconds: float
    others_seconds: float  # that other processes have spent on `cpus`, from an arbitrary start


def _read() -> _Reading:
    """Time at a low priority does not count, since such a process gives way to our threads."""
    times = psutil.cpu_times(percpu=True)
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(times))
    busy = sum(times[cpu].user + times[cpu].system for cpu in cpus if cpu < len(times))
    own = time.process_time()
    return _Reading(time.monotonic(), frozenset(cpus), own, busy - own)


def _was_a_pause(before: _Reading, now: _Reading) -> bool:
    """What ran while this process waited, such as a compiler for an agent, has often ended."""
    seconds = now.at - before.at
    return seconds > 2 * _SPAN_SECONDS and now.own_seconds - before.own_seconds < seconds / 2


_last: _Reading | None = None
_free = math.inf


def free_cpus() -> float:
    """The mean between the last two readings, which this takes when they are due."""
    global _last, _free
    if (before := _last) is None or time.monotonic() - before.at >= _SPAN_SECONDS:
        _last = now = _read()
        if before is not None and before.cpus == now.cpus and not _was_a_pause(before, now):
            taken = (now.others_seconds - before.others_seconds) / (now.at - before.at)
            _free = len(now.cpus) - taken
    return _free
