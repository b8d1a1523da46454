"""Memory for cache pages and recurrent states, of which some is kept for the next ones.

New memory must be faulted in and zeroed by the system while the other threads wait.
"""

import weakref
from collections import deque
from contextlib import suppress

import torch

from .memory import allocate_bytes

KEPT_BYTES = 256 << 20

# Finalizers run on any thread, and in the middle of other calls, so each access is a single step.
_kept: dict[int, deque[torch.Tensor]] = {}  # by size


def recycled_bytes(count: int) -> torch.Tensor:
    """Uninitialized int8 memory, which is reused once it and all its views are gone."""
    block = _take(count)
    loan = block.numpy()
    weakref.finalize(loan, _keep, block).atexit = False
    return torch.from_numpy(loan)


def _take(count: int) -> torch.Tensor:
    with suppress(IndexError, KeyError):
        return _kept[count].pop()
    return allocate_bytes(count)


def _keep(block: torch.Tensor) -> None:
    """At the limit, blocks of other sizes go first: they may be another model's."""
    sizes = _kept.copy()
    total = len(block) + sum(size * len(blocks) for size, blocks in sizes.items())
    for size, blocks in sizes.items():
        with suppress(IndexError):
            while total > KEPT_BYTES and size != len(block):
                total -= len(blocks.pop())
    if total <= KEPT_BYTES:
        _kept.setdefault(len(block), deque()).append(block)
