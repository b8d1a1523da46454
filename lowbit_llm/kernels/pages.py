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
    value_size: int | None = None  # None: as the keys
    keys_by_token: bool = False
    # An indexer's page has no values, and one key for each run of so many tokens.
    index_run: int = 0

    @property
    def sizes(self) -> tuple[int, int]:
        """Of a key and of a value."""
        return self.head_size, self.value_size or self.head_size

    @property
    def problem(self) -> str | None:
        for size in self.sizes:
            if size % 16 or not 0 < size <= structs.MAX_HEAD_SIZE:
                most = structs.MAX_HEAD_SIZE
                return f"its head size, {size}, is not a multiple of 16 up to {most}"
        return None

    @property
    def index_slots(self) -> int:
        return -(-PAGE_TOKENS // (16 * self.index_run)) * 16

    @property
    def nbytes(self) -> int:
        if self.index_run:
            return self.layers * 2 * self.head_size * self.index_slots
        head_bytes = sum(self.sizes) + 8 if self.int8 else 2 * sum(self.sizes)
        return PAGE_TOKENS * self.layers * self.kv_heads * head_bytes

    @property
    def token_bytes(self) -> int:
        return self.nbytes // PAGE_TOKENS

    def fields(self, page: torch.Tensor) -> list[torch.Tensor]:
        """Views [layers, kv_heads, tokens, n] of keys and values and then, with int8, scales."""
        heads = page.view(self.layers, self.kv_heads, -1)
        heads = heads if self.int8 else heads.view(torch.float16)
        keys_end, end = PAGE_TOKENS * self.head_size, PAGE_TOKENS * sum(self.sizes)
        keys = heads[..., :keys_end]
        if self.keys_by_token:
            keys = keys.unflatten(-1, (PAGE_TOKENS, -1))
        else:
            keys = keys.unflatten(-1, (self.head_size, -1)).mT
        if self.index_run:
            return [keys]
        values = heads[..., keys_end:end].unflatten(-1, (PAGE_TOKENS, -1))
        if not self.int8:
            return [keys, values]
        return [keys, values, *heads[..., end:].view(torch.float32)[..., None].chunk(2, -2)]

    def clear_after(self, page: torch.Tensor, length: int) -> None:
        """Zeroes the unused slots of the last page of `length` tokens."""
        run, start = self.index_run or 1, (length - 1) // PAGE_TOKENS * PAGE_TOKENS
        for field in self.fields(page):
            field[:, :, length // run - start // run :] = 0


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
        """Keys (field 0) or values (field 1) as float32 [kv_heads, tokens, their size]."""
        size = self.shape.sizes[field]
        parts = [torch.zeros(self.shape.kv_heads, self.released * PAGE_TOKENS, size)]
        for page in self.pages[self.released : -(-tokens // PAGE_TOKENS)]:
            assert page is not None
            fields = self.shape.fields(page)
            stored = fields[field][layer].float()
            parts.append(stored * fields[2 + field][layer] if self.shape.int8 else stored)
        return torch.cat(parts, dim=1)[:, :tokens]
