"""Memory for cache pages, of which some is kept for the next cache.

New memory must be faulted in and zeroed by the system while the other threads wait.
"""

import weakref
from collections import deque
from contextlib import suppress

import torch

from .memory import allocate_bytes

KEPT_BYTES = 256 << 20

# Finalizers run on any thread, and in the middle of other calls, so each access is a single step.
_kept: deque[torch.Tensor] = deque()


def recycled_bytes(count: int) -> torch.Tensor:
    """Uninitialized int8 memory, which is reused once it and all its views are gone."""
    block = _take(count)
    loan = block.numpy()
    weakref.finalize(loan, _keep, block).atexit = False
    return torch.from_numpy(loan)


def _take(count: int) -> torch.Tensor:
    with suppress(IndexError):
        while len(block := _kept.pop()) != count:
            pass
        return block
    return allocate_bytes(count)


def _keep(block: torch.Tensor) -> None:
    """Keeps blocks of the latest size only, so that counting them gives their bytes."""
    with suppress(IndexError):
        if len(_kept[-1]) != len(block):
            _kept.clear()
    if (len(_kept) + 1) * len(block) <= KEPT_BYTES:
        _kept.append(block)
