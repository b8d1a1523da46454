"""The memory of a KV cache, as the kernels address it."""

import ctypes
from typing import Any, NamedTuple

import torch

from . import structs
from .recycling import recycled_bytes
from .structs import PAGE_TOKENS


class PageShape(NamedTuple):
    """A page holds PAGE_TOKENS tokens of one sequence, for all these layers."""

    layers: int
    kv_heads: int
    head_size: int
    int8: bool

    @property
    def is_supported(self) -> bool:
        return self.head_size % 16 == 0 and 0 < self.head_size <= structs.MAX_HEAD_SIZE

    @property
    def token_bytes(self) -> int:
        head_bytes = self.head_size + 4 if self.int8 else 2 * self.head_size
        return self.layers * self.kv_heads * 2 * head_bytes

    @property
    def nbytes(self) -> int:
        return PAGE_TOKENS * self.token_bytes

    def fields(self, page: torch.Tensor) -> list[torch.Tensor]:
        """Views [layers, kv_heads, tokens, n] of keys and values and then, with int8, scales."""
        heads = page.view(self.layers, self.kv_heads, -1)
        heads = heads if self.int8 else heads.view(torch.float16)
        size = PAGE_TOKENS * self.head_size
        keys = heads[..., :size].unflatten(-1, (self.head_size, PAGE_TOKENS)).mT
        values = heads[..., size : 2 * size].unflatten(-1, (PAGE_TOKENS, self.head_size))
        if not self.int8:
            return [keys, values]
        return [keys, values, *heads[..., 2 * size :].view(torch.float32)[..., None].chunk(2, -2)]


class Pages:
    """One sequence's pages. Copies share them, and a shared page is copied before it is written."""

    def __init__(self, shape: PageShape, pages: list[torch.Tensor] | None = None) -> None:
        self.shape = shape
        self.pages = list(pages or [])
        for page in self.pages:
            dense = page.dtype == torch.int8 and page.is_cpu and page.is_contiguous()
            if not dense or page.shape != (shape.nbytes,):
                raise ValueError(f"a cache page must be {shape.nbytes} int8 values on the CPU")
        self._owned: set[int] = set()
        self._update_pointers()

    def _update_pointers(self) -> None:
        self._pointers = (ctypes.c_void_p * len(self.pages))(
            *map(torch.Tensor.data_ptr, self.pages)
        )

    def fork(self) -> "Pages":
        self._owned.clear()
        return Pages(self.shape, self.pages)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Pages":
        return self.fork()

    def __reduce__(self) -> tuple[Any, ...]:
        # Copies, because torch.multiprocessing moves what it sends to shared memory.
        return Pages, (self.shape, [page.clone() for page in self.pages])

    def truncate(self, tokens: int) -> None:
        del self.pages[-(-tokens // PAGE_TOKENS) :]

    def for_writing(self, past: int, tokens: int) -> structs.Sequence:
        """Makes room for `tokens` after `past`."""
        if past > len(self.pages) * PAGE_TOKENS:
            raise ValueError(f"the cache holds fewer than {past} tokens")
        for index in range(past // PAGE_TOKENS, -(-(past + tokens) // PAGE_TOKENS)):
            if index < len(self.pages) and index in self._owned:
                continue
            page = recycled_bytes(self.shape.nbytes)
            self._owned.discard(index)
            if index < len(self.pages):
                self.pages[index] = page.copy_(self.pages[index])
            else:
                self.pages.append(page)  # kernels read no slot before they have written it
            self._update_pointers()
            self._owned.add(index)
        return structs.Sequence(self._pointers, past, tokens)

    def for_reading(self, past: int, tokens: int) -> structs.Sequence:
        if past < 0 or past + tokens > len(self.pages) * PAGE_TOKENS:
            raise ValueError(f"the cache does not hold tokens {past} to {past + tokens}")
        return structs.Sequence(self._pointers, past, tokens)

    def read(self, layer: int, tokens: int, field: int) -> torch.Tensor:
        """Keys (field 0) or values (field 1) as float32 [kv_heads, tokens, head_size]."""
        parts = [torch.zeros(self.shape.kv_heads, 0, self.shape.head_size)]
        for page in self.pages[: -(-tokens // PAGE_TOKENS)]:
            fields = self.shape.fields(page)
            stored = fields[field][layer].float()
            parts.append(stored * fields[2 + field][layer] if self.shape.int8 else stored)
        return torch.cat(parts, dim=1)[:, :tokens]
