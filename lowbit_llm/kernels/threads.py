"""How many threads the kernels use, and what must happen before any of them start."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from .busy_cpus import free_cpus
from .cgroups import cpu_quota

_CPUS = Path("/sys/devices/system/cpu")

_MEASURING_NOISE = 0.2  # in CPUs

_AT_IMPORT = torch.get_num_threads()
# torch counts the machine's cores. Any other number is somebody's choice.
_IS_TORCHS_GUESS = not {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys() and (
    _AT_IMPORT in (psutil.cpu_count(logical=False), psutil.cpu_count())
)


def _cores() -> int:
    """The physical cores that this process may run on."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or _AT_IMPORT
    cpus = os.sched_getaffinity(0)
    with suppress(OSError):
        return len({(_CPUS / f"cpu{n}/topology/thread_siblings_list").read_text() for n in cpus})
    return len(cpus)


@cache
def usable_cores() -> int:
    return max(1, round(min(_cores(), cpu_quota())))


@cache
def _shares_machine() -> bool:
    """A quota is a promise of CPU time, however busy other containers keep the host."""
    return cpu_quota() == math.inf


def thread_count() -> int:
    """torch's. Until somebody sets that, no more than can really run at once."""
    count = torch.get_num_threads()
    return min(count, usable_cores()) if _IS_TORCHS_GUESS and count == _AT_IMPORT else count


def threads_for_next_call() -> int:
    """The default count leaves out the cores that other processes are using.

    Workers meet at a barrier every few microseconds, so all of them wait for as long as one is off
    its core. The last of n workers therefore pays only if it is off less than 1/n of the time.
    """
    count = thread_count()
    if count == 1 or not _IS_TORCHS_GUESS or count != usable_cores() or not _shares_machine():
        return count
    return max(1, int(min(count, free_cpus() + max(1 / count, _MEASURING_NOISE))))


def _initialize_torch_math() -> None:
    """torch's math library sets itself up in its first call. If that call is spread over threads,
    about one in a hundred is off by 1e-4 (pytorch/pytorch#188792). One value needs no threads."""
    for dtype in (torch.float32, torch.float64):
        value = torch.ones(1, dtype=dtype, device="cpu")
        for function in (torch.cos, torch.sin, torch.exp, torch.log, torch.sqrt, torch.tanh):
            function(value)


_initialize_torch_math()
