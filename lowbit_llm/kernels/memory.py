"""Hints to the operating system about large tensors. They do nothing outside Linux."""

import ctypes
import mmap
import sys

import torch


def _advise(tensor: torch.Tensor, advice: int) -> None:
    """Advises on the pages that lie wholly inside a contiguous tensor."""
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if end > start:
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)


_LIBC = ctypes.CDLL(None)


def allocate_bytes(count: int) -> torch.Tensor:
    """Uninitialized int8 memory that kernels will stream: huge pages save a TLB miss per 4 KB."""
    data = torch.empty(count, dtype=torch.int8, device="cpu")
    if sys.platform == "linux":
        _advise(data, mmap.MADV_HUGEPAGE)
    return data


def discard(tensor: torch.Tensor) -> None:
    """Gives back a tensor's memory while its file stays mapped. Its values are lost."""
    if sys.platform == "linux" and tensor.is_contiguous():
        _advise(tensor, mmap.MADV_DONTNEED)


def return_freed_memory() -> None:
    """glibc keeps freed blocks that lie between live ones, such as a conversion's temporaries."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
