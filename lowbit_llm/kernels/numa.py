"""Keeps each thread on one NUMA node, and the rows of a weight on the node that reads them.

Workers take contiguous shares of a multiply's rows, so each node gets a run of workers. Nothing
here acts on a machine with one node, or if the user has placed the threads or the memory.
"""

import ctypes
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from .memory import is_paged, move_to_node
from .threads import thread_count

_NODES, _OWN_POLICY = Path("/sys/devices/system/node"), Path("/proc/self/numa_maps")
_USERS_PLACEMENT = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"}
_MASK_BYTES = 128

_pinned = threading.local()


def _cpus(listed: str) -> Iterator[int]:
    """Of a list such as "0-3,8"."""
    for run in listed.replace(",", " ").split():
        first, _, last = run.partition("-")
        yield from range(int(first), int(last or first) + 1)


@cache
def _nodes() -> dict[int, frozenset[int]]:
    """Each node's CPUs. It is empty if there is nothing for us to place."""
    with suppress(OSError), _OWN_POLICY.open(errors="replace") as policies:
        listed = {int(n.parent.name[4:]): n.read_text() for n in _NODES.glob("node[0-9]*/cpulist")}
        nodes = {node: cpus for node in sorted(listed) if (cpus := frozenset(_cpus(listed[node])))}
        # numactl's --interleave and --membind show here.
        is_ours = policies.readline().split()[1:2] == ["default"]
        if len(nodes) > 1 and is_ours and not _USERS_PLACEMENT & os.environ.keys():
            return nodes
    return {}


def worker_nodes(threads: int) -> list[int]:
    """Nodes get workers in proportion to their allowed CPUs. Empty: the workers run anywhere."""
    allowed = os.sched_getaffinity(0) if _nodes() else set()
    by_cpu = [node for node, cpus in _nodes().items() for _ in cpus & allowed]
    if threads < 2 or len(set(by_cpu)) < 2:
        return []
    return [by_cpu[(2 * worker + 1) * len(by_cpu) // (2 * threads)] for worker in range(threads)]


def pin_workers(threads: int, send: Callable[[ctypes.Array[ctypes.c_char], int], object]) -> None:
    """Gives `send` each worker's mask of CPUs, if those have changed for the calling thread."""
    if not _nodes():
        return
    allowed = frozenset(os.sched_getaffinity(0))
    if vars(_pinned).get("state") == (threads, allowed):
        return
    sets = [_nodes()[node] & allowed for node in worker_nodes(threads)] or [allowed] * threads
    masks = (sum(1 << cpu for cpu in cpus if cpu < 8 * _MASK_BYTES) for cpus in sets)
    joined = b"".join(mask.to_bytes(_MASK_BYTES, "little") for mask in masks)
    send(ctypes.create_string_buffer(joined), _MASK_BYTES)
    _pinned.state = threads, allowed


def place_rows(panels: Sequence[torch.Tensor]) -> None:
    """Moves the panels [count, bytes] of weights that one multiply reads, one after the other.

    A stack of experts is cut between experts. Workers take the chosen ones in that order too.
    """
    workers = worker_nodes(thread_count())
    # A page that comes from the disk lands on the node that asks for it.
    if not workers or any(map(is_paged, panels)):
        return
    total, start = sum(map(len, panels)), 0
    try:
        for weight in panels:
            for node, count in Counter(workers).items():
                ends = workers.index(node), workers.index(node) + count
                begin, end = (max(0, total * each // len(workers) - start) for each in ends)
                move_to_node(weight[begin:end], node)
            start += len(weight)
    except OSError as error:
        warnings.warn(
            f"Weights could not be moved to the NUMA nodes that read them ({error.strerror}), so "
            "decoding may be slower. In a container, allow move_pages (--cap-add SYS_NICE).",
            stacklevel=1,
        )
