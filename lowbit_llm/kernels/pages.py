"""The memory of a KV cache, as the kernels address it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch

from . import packed_pages, structs
from .packed_pages import Rounded
from .recycling import recycled_bytes
from .structs import PAGE_TOKENS

CPU = torch.device("cpu")
CacheFormat = Literal["float16", "int8", "int4"]
# Each is called with a shared page and its new copy. Other ranks then copy theirs.
copy_listeners: list[Callable[[torch.Tensor, torch.Tensor], None]] = []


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
    packed_bits: int = 0  # 4 or 8 for attention in integers, and then not `int8`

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
            if self.packed_bits and (size % structs.GROUP_SIZE or self.packed_bits not in (4, 8)):
                return f"its heads of {size} cannot be packed in {self.packed_bits} bits"
        return None

    @property
    def index_slots(self) -> int:
        return -(-PAGE_TOKENS // (16 * self.index_run)) * 16

    @property
    def nbytes(self) -> int:
        if self.index_run:
            return self.layers * 2 * self.head_size * self.index_slots
        if self.packed_bits:
            return (
                self.layers * self.kv_heads * packed_pages.head_bytes(self.sizes, self.packed_bits)
            )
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

    def as_stored(self, states: torch.Tensor, field: int) -> torch.Tensor:
        """Keys (field 0) or values (field 1) [..., size], as they come back out of a page."""
        if self.packed_bits:
            return Rounded.of(states, field, self.packed_bits).states()
        if not self.int8:
            return states.half().float()
        step = states.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
        return (states / step).round() * step

    @contextmanager
    def editing(self, heads: torch.Tensor, field: int) -> Iterator[Rounded]:
        """Unpacks the field of some of a packed page's heads, and then packs it again."""
        rounded = packed_pages.unpack(heads, self.sizes, self.packed_bits, field)
        yield rounded
        packed_pages.pack(heads, self.sizes, self.packed_bits, field, rounded)

    def clear_after(self, page: torch.Tensor, length: int) -> None:
        """Zeroes the unused slots of the last page of `length` tokens."""
        run, start = self.index_run or 1, (length - 1) // PAGE_TOKENS * PAGE_TOKENS
        for index in (0, 1) if self.packed_bits else ():
            with self.editing(page.view(self.layers * self.kv_heads, -1), index) as (levels, steps):
                levels[:, length - start :] = steps[:, length - start :] = 0
        for field in () if self.packed_bits else self.fields(page):
            field[:, :, length // run - start // run :] = 0


def new_bytes(count: int, device: torch.device) -> torch.Tensor:
    """Uninitialized int8 memory. Off the CPU, torch's allocator does the recycling."""
    if device == CPU:
        return recycled_bytes(count)
    with torch.inference_mode(False):
        return torch.empty(count, dtype=torch.int8, device=device)


class Pages:
    """One sequence's pages. Copies share them, and a shared page is copied before it is written."""

    def __init__(
        self,
        shape: PageShape,
        pages: Sequence[torch.Tensor | None] = (),
        device: torch.device = CPU,
    ) -> None:
        """The first pages may be None, where a window has left them behind."""
        self.shape, self.pages, self.device = shape, list(pages), device
        self.released = sum(page is None for page in pages)
        for page in self.pages[self.released :]:
            dense = page is not None and page.device == device and page.is_contiguous()
            if (
                page is None
                or not dense
                or (page.dtype, page.shape) != (torch.int8, (shape.nbytes,))
            ):
                raise ValueError(f"a cache page must be {shape.nbytes} int8 values on {device}")
        self._owned: set[int] = set()
        self._table: torch.Tensor | None = None

    @property
    def table_address(self) -> int:
        """Of the pages' addresses, on their device. Valid until the pages change."""
        if self._table is None:
            addresses = [0 if page is None else page.data_ptr() for page in self.pages]
            self._table = torch.tensor(addresses, dtype=torch.int64, device=self.device)
        return self._table.data_ptr()

    def fork(self) -> "Pages":
        self._owned.clear()
        return Pages(self.shape, self.pages, self.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Pages":
        return self.fork()

    def __reduce__(self) -> tuple[Any, ...]:
        # Copies, because torch.multiprocessing moves what it sends to shared memory.
        pages = [None if each is None else each.clone() for each in self.pages]
        return Pages, (self.shape, pages, self.device)

    def truncate(self, tokens: int) -> None:
        del self.pages[-(-tokens // PAGE_TOKENS) :]
        self.released = min(self.released, len(self.pages))

    def release_before(self, token: int) -> None:
        count = min(token // PAGE_TOKENS, len(self.pages))
        if count > self.released:
            self.pages[:count], self.released = [None] * count, count
            self._table = None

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
            page = new_bytes(self.shape.nbytes, self.device)
            self._owned.discard(index)
            if index == len(self.pages):
                self.pages.append(page)  # kernels read no slot before they have written it
            elif (shared := self.pages[index]) is not None:
                self.pages[index] = page.copy_(shared)
                for listener in copy_listeners:
                    listener(shared, page)
            self._table = None
            self._owned.add(index)

    def read(self, layer: int, tokens: int, field: int) -> torch.Tensor:
        """Keys (field 0) or values (field 1) as float32 [kv_heads, tokens, their size].

        Of an indexer's keys, only those of the tokens that end a run have a meaning.
        """
        shape, share = self.shape, self.shape.nbytes // self.shape.layers
        sizes = shape.kv_heads, self.released * PAGE_TOKENS, shape.sizes[field]
        values = torch.zeros(sizes, dtype=torch.float32, device=self.device)
        held = (page for page in self.pages[: -(-tokens // PAGE_TOKENS)] if page is not None)
        if parts := [page[layer * share : (layer + 1) * share] for page in held]:
            if shape.packed_bits:
                heads = torch.cat(parts).view(len(parts) * shape.kv_heads, -1)
                rounded = packed_pages.unpack(heads, shape.sizes, shape.packed_bits, field)
                stored = rounded.states().unflatten(0, (len(parts), -1))
            else:
                fields = shape._replace(layers=len(parts)).fields(torch.cat(parts))
                stored = fields[field].float() * (fields[2 + field] if shape.int8 else 1)
            if shape.index_run:
                stored = stored.repeat_interleave(shape.index_run, 2)[:, :, :PAGE_TOKENS]
            values = torch.cat((values, stored.transpose(0, 1).flatten(1, 2)), dim=1)
        return values[:, :tokens]

    def write(self, layer: int, past: int, *new: torch.Tensor) -> None:
        """Rounds keys and any values [tokens, kv_heads, size] into reserved pages, in torch."""
        if self.shape.packed_bits:
            return self._write_packed(layer, past, *new)
        if self.shape.int8:
            scales = [each.abs().amax(-1, keepdim=True) / 127 for each in new]
            pairs = zip(new, scales, strict=True)
            stored = [(each * torch.where(s > 1e-35, 1 / s, 0)).round() for each, s in pairs]
        else:
            stored, scales = [each.clamp(-65504, 65504) for each in new], []
        run, end = self.shape.index_run or 1, past + len(new[0])
        for index in range(past // PAGE_TOKENS, -(-end // PAGE_TOKENS)):
            first = max(past, index * PAGE_TOKENS)
            first, stop = first + (-1 - first) % run, min(end, (index + 1) * PAGE_TOKENS)
            page = self.pages[index]
            assert page is not None
            for field, values in zip(self.shape.fields(page), stored + scales, strict=True):
                own = values[first - past : stop - past : run].transpose(0, 1)
                field[layer, :, first % PAGE_TOKENS // run :][:, : own.shape[1]] = own
        return None

    def _write_packed(self, layer: int, past: int, *new: torch.Tensor) -> None:
        shape, end = self.shape, past + len(new[0])
        for start in range(past - past % PAGE_TOKENS, end, PAGE_TOKENS):
            first, stop = max(past, start), min(end, start + PAGE_TOKENS)
            page = self.pages[start // PAGE_TOKENS]
            assert page is not None
            for field, states in enumerate(new):
                own = states[first - past : stop - past].transpose(0, 1)
                with shape.editing(
                    page.view(shape.layers, shape.kv_heads, -1)[layer], field
                ) as old:
                    for part, given in zip(
                        old, Rounded.of(own, field, shape.packed_bits), strict=True
                    ):
                        part[:, first - start : stop - start] = given
