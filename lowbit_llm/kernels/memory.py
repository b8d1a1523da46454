"""Hints to the operating system about large tensors. They do nothing outside Linux."""

import ctypes
import mmap
import os
import platform
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy
import torch

_LIBC: Any = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
_WORTH_RELEASING = 1 << 14
_WINDOW = 1 << 25
_POPULATE_READ, _COLLAPSE = 22, 25  # madvise, since Linux 5.14 and 6.1
_MOVE_PAGES = {"x86_64": 279, "aarch64": 239}.get(platform.machine())  # a system call
_OWN_PAGES_ONLY = 2

_paged = weakref.WeakSet[torch.UntypedStorage]()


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


def advise_random_reads(tensor: torch.Tensor, is_random: bool) -> None:
    """For a view of a file. Random reads fetch only their own page, and nothing ahead of it."""
    if sys.platform == "linux":
        _advise(tensor, mmap.MADV_RANDOM if is_random else mmap.MADV_NORMAL)


def mark_paged(tensor: torch.Tensor) -> None:
    """For a view of a file that does not fit in memory. Kernels then read ahead what they need."""
    _paged.add(tensor.untyped_storage())


def is_paged(tensor: torch.Tensor) -> bool:
    return bool(_paged) and tensor.untyped_storage() in _paged


def move_to_node(tensor: torch.Tensor, node: int) -> None:
    """Moves a contiguous tensor's pages to a NUMA node, except those that other processes map."""
    if _LIBC is None or _MOVE_PAGES is None or tensor.nbytes < mmap.PAGESIZE:
        return
    _advise(tensor, _POPULATE_READ)
    start = tensor.data_ptr()
    pages = numpy.arange(start, start + tensor.nbytes, mmap.PAGESIZE, dtype=numpy.uint64)
    nodes, results = numpy.full((2, len(pages)), node, dtype=numpy.int32)
    addresses = (array.ctypes.data for array in (pages, nodes, results))
    arguments = _MOVE_PAGES, 0, len(pages), *addresses, _OWN_PAGES_ONLY
    if _LIBC.syscall(*map(ctypes.c_long, arguments)) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))


def allocate_bytes(count: int) -> torch.Tensor:
    """Uninitialized int8 memory that kernels will stream."""
    return with_huge_pages(torch.empty(count, dtype=torch.int8, device="cpu"))


def _mapped_files() -> Iterator[range]:
    """Their addresses."""
    lines = Path("/proc/self/maps").read_bytes().splitlines() if sys.platform == "linux" else []
    for line in lines:
        span, _, _, _, inode = line.split()[:5]
        if inode != b"0":
            yield range(*(int(address, 16) for address in span.split(b"-")))


def is_file_backed(tensor: torch.Tensor) -> bool:
    first, last = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes - 1
    return any(first in file and last in file for file in _mapped_files())


def cache_in_huge_pages(file: str | Path, is_cached: bool) -> None:
    """Brings a file into the page cache as huge pages, which any later mapping of it then gets.

    Decoding from those is 5 to 10% faster. What is cached already has to be copied for that.
    """
    size = os.path.getsize(file) if sys.platform == "linux" else 0
    with suppress(OSError), open(file, "rb") as opened:
        for start in range(0, size - _WINDOW // 16, _WINDOW):
            length = min(_WINDOW, size - start)
            with mmap.mmap(opened.fileno(), length, prot=mmap.PROT_READ, offset=start) as window:
                window.madvise(mmap.MADV_HUGEPAGE)
                window.madvise(_COLLAPSE if is_cached else _POPULATE_READ)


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
