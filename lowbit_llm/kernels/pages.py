"""The memory of a KV cache, as the kernels address it."""

import ctypes
from collections.abc import Sequence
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

    def __init__(self, shape: PageShape, pages: Sequence[torch.Tensor | None] = ()) -> None:
        """The first pages may be None, where a window has left them behind."""
        self.shape, self.pages = shape, list(pages)
        self.released = sum(page is None for page in pages)
        for page in self.pages[self.released :]:
            dense = page is not None and page.is_cpu and page.is_contiguous()
            if (
                page is None
                or not dense
                or (page.dtype, page.shape) != (torch.int8, (shape.nbytes,))
            ):
                raise ValueError(f"a cache page must be {shape.nbytes} int8 values on the CPU")
        self._owned: set[int] = set()
        self._update_table()

    def _update_table(self) -> None:
        addresses = (None if page is None else page.data_ptr() for page in self.pages)
        self._table = (ctypes.c_void_p * len(self.pages))(*addresses)
        # Valid until a page is added, copied or released.
        self.table_address = ctypes.addressof(self._table)

    def fork(self) -> "Pages":
        self._owned.clear()
        return Pages(self.shape, self.pages)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Pages":
        return self.fork()

    def __reduce__(self) -> tuple[Any, ...]:
        # Copies, because torch.multiprocessing moves what it sends to shared memory.
        return Pages, (self.shape, [None if each is None else each.clone() for each in self.pages])

    def truncate(self, tokens: int) -> None:
        del self.pages[-(-tokens // PAGE_TOKENS) :]
        self.released = min(self.released, len(self.pages))

    def release_before(self, token: int) -> None:
        count = min(token // PAGE_TOKENS, len(self.pages))
        if count > self.released:
            self.pages[:count], self.released = [None] * count, count
            self._update_table()

    def holds_window(self, length: int, window: int) -> bool:
        """Whether it has the keys that the token after `length` sees. Window 0: all of them."""
        first = max(0, length - window + 1) if window else 0
        return self.released * PAGE_TOKENS <= first and 0 <= length <= len(self.pages) * PAGE_TOKENS

    def reserve(self, past: int, tokens: int, window: int) -> None:
        """Makes room for `tokens` after `past`."""
        if not self.holds_window(past, window):
            raise ValueError(f"the cache does not hold the {past} tokens before these")
        for index in range(past // PAGE_TOKENS, -(-(past + tokens) // PAGE_TOKENS)):
            if index < len(self.pages) and index in self._owned:
                continue
            page = recycled_bytes(self.shape.nbytes)
            self._owned.discard(index)
            if index == len(self.pages):
                self.pages.append(page)  # kernels read no slot before they have written it
            elif (shared := self.pages[index]) is not None:
                self.pages[index] = page.copy_(shared)
            self._update_table()
            self._owned.add(index)

    def read(self, layer: int, tokens: int, field: int) -> torch.Tensor:
        """Keys (field 0) or values (field 1) as float32 [kv_heads, tokens, head_size]."""
        parts = [
            torch.zeros(self.shape.kv_heads, self.released * PAGE_TOKENS, self.shape.head_size)
        ]
        for page in self.pages[self.released : -(-tokens // PAGE_TOKENS)]:
            assert page is not None
            fields = self.shape.fields(page)
            stored = fields[field][layer].float()
            parts.append(stored * fields[2 + field][layer] if self.shape.int8 else stored)
        return torch.cat(parts, dim=1)[:, :tokens]
