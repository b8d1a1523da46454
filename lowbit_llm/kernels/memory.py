"""Hints to the operating system about large tensors. They do nothing outside Linux."""

import ctypes
import mmap
import sys
from collections.abc import Callable
from pathlib import Path

import torch

_LIBC = ctypes.CDLL(None)
_WORTH_RELEASING = 1 << 14


def _advise(tensor: torch.Tensor, advice: int) -> None:
    """Advises on the pages that lie wholly inside a contiguous tensor."""
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if end > start:
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)


def with_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """For new memory. They save a page fault, and later a TLB miss, per 4 KB."""
    if sys.platform == "linux":
        _advise(tensor, mmap.MADV_HUGEPAGE)
    return tensor


def allocate_bytes(count: int) -> torch.Tensor:
    """Uninitialized int8 memory that kernels will stream."""
    return with_huge_pages(torch.empty(count, dtype=torch.int8, device="cpu"))


def is_file_backed(tensor: torch.Tensor) -> bool:
    if sys.platform != "linux":
        return False
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, _, _, _, inode = line.split()[:5]
        start, end = (int(address, 16) for address in span.split(b"-"))
        if start <= tensor.data_ptr() < end:
            return inode != b"0" and tensor.data_ptr() + tensor.nbytes <= end
    return False


def evict(tensor: torch.Tensor) -> None:
    """Drops a file-backed tensor from resident memory. A later read gives the file's values."""
    if tensor.dim() >= 2 and tensor.mT.is_contiguous():
        tensor = tensor.mT
    if sys.platform == "linux" and tensor.is_contiguous():
        _advise(tensor, mmap.MADV_DONTNEED)


def releaser(*tensors: torch.Tensor) -> Callable[[], None]:
    """A function that evicts those of these unmodified tensors that are views of a file."""

    def release() -> None:
        for tensor in tensors:
            if tensor.nbytes >= _WORTH_RELEASING and is_file_backed(tensor):
                evict(tensor)

    return release


def return_freed_memory() -> None:
    """glibc keeps freed blocks that lie between live ones, such as a conversion's temporaries."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
