"""An embedding that is too large for memory, and so is read from its files a few rows at a time.

It is no parameter. What walks a model's parameters, to convert, count, check or move them, passes
it by, and copies of the model share it.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from ..kernels.memory import advise_random_reads, evict, is_file_backed
from .extend import extend, restore
from .sources import Source

# How the names of such embeddings end: Qwen4's table of hashed n-grams.
TABLE_NAME = "ple.ple_embedding.ngram_embedding"
_SAMPLED_RUNS, _RUN_ROWS = 64, 64
# Up to this many are quicker to copy one by one than shard by shard.
_FEW_ROWS = 128


@dataclass(frozen=True, eq=False)
class Shard:
    """Consecutive rows, as their file has them."""

    data: torch.Tensor  # [rows, columns], or uint8 [rows, bytes] of GGUF blocks
    scales: torch.Tensor | None = None  # [blocks of rows, groups of columns]
    block_rows: int = 0  # that share a row of scales; 0 for all

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [self.data] if self.scales is None else [self.data, self.scales]


@dataclass(eq=False)
class Table:
    shards: Sequence[Shard]
    gguf_type: str | None = None  # such as "Q4_0", if the data are blocks
    group_size: int = 0  # the columns that share a scale; 0 for all
    # The shards are unmodified views of files, so their pages can be dropped and read again.
    is_in_files: bool = True
    _drops_pages = False

    def __post_init__(self) -> None:
        layouts = {tuple((t.dtype, t.shape[1:]) for t in shard.tensors) for shard in self.shards}
        if len(layouts) != 1 or any(t.dim() != 2 for t in self.shards[0].tensors):
            raise ValueError("its shards are not matrices of one width and type")
        self._starts = np.cumsum([0, *(len(shard.data) for shard in self.shards)])
        # numpy has no bfloat16 or FP8, but copies a few rows several times faster than torch.
        self._bytes = [
            [tensor.contiguous().view(torch.uint8).numpy() for tensor in shard.tensors]
            for shard in self.shards
        ]
        first = self._decoded(self.shards[0].data[:1])
        self.shape = int(self._starts[-1]), first.shape[1]
        self.groups = torch.arange(self.shape[1], device="cpu") // (
            self.group_size or self.shape[1]
        )
        self._mapped = [
            list(filter(is_file_backed, shard.tensors)) if self.is_in_files else []
            for shard in self.shards
        ]
        self._expect(random_reads=True)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Table":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.shards, self.gguf_type, self.group_size, False)

    @property
    def format(self) -> str:
        return (self.gguf_type or str(self.shards[0].data.dtype).removeprefix("torch.")).lower()

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for shard in self.shards for tensor in shard.tensors)

    @cached_property
    def digest(self) -> str:
        """Of runs of rows spread over the table, since to read it all would take minutes."""
        count, sha = self.shape[0], hashlib.sha256()
        with self.read_once(random_reads=True):
            for start in range(0, count, max(_RUN_ROWS, count // _SAMPLED_RUNS)):
                rows = np.arange(start, min(count, start + _RUN_ROWS))
                sha.update(self.values(rows).numpy().data)
        return sha.hexdigest()

    def _expect(self, random_reads: bool) -> None:
        for tensors in self._mapped:
            for tensor in tensors:
                advise_random_reads(tensor, random_reads)

    @contextmanager
    def read_once(self, random_reads: bool) -> Iterator[None]:
        """Inside, the pages that a read brings into memory leave it again."""
        self._expect(random_reads)
        self._drops_pages = True
        try:
            yield
        finally:
            self._drops_pages = False
            self._expect(random_reads=True)

    def _copy(self, index: int, rows: Any, parts: list[np.ndarray], places: Any) -> None:
        """From a shard. `rows` and `places` are two numbers, or two arrays."""
        arrays = self._bytes[index]
        parts[0][places] = arrays[0][rows]
        if len(arrays) > 1:
            parts[1][places] = arrays[1][rows // (self.shards[index].block_rows or len(arrays[0]))]

    def stored(self, rows: np.ndarray) -> list[torch.Tensor]:
        """The data of these rows, and then their scales if there are any."""
        if rows.min() < 0 or rows.max() >= self.shape[0]:
            raise IndexError(f"The table has rows 0 to {self.shape[0] - 1} only.")
        owners = self._starts.searchsorted(rows, "right") - 1
        rows = rows - self._starts[owners]
        parts = [np.empty((len(rows), each.shape[1]), np.uint8) for each in self._bytes[0]]
        if len(rows) <= _FEW_ROWS and not self._drops_pages:
            for place, (index, row) in enumerate(zip(owners.tolist(), rows.tolist(), strict=True)):
                self._copy(index, row, parts, place)
        else:
            for index in np.bincount(owners).nonzero()[0].tolist():
                places = (owners == index).nonzero()[0]
                self._copy(index, rows[places], parts, places)
                for tensor in self._mapped[index] if self._drops_pages else ():
                    evict(tensor)
        types = (tensor.dtype for tensor in self.shards[0].tensors)
        return [torch.from_numpy(p).view(dtype) for p, dtype in zip(parts, types, strict=True)]

    def _decoded(self, data: torch.Tensor) -> torch.Tensor:
        if self.gguf_type is None:
            return data.float()
        import gguf

        kind = gguf.GGMLQuantizationType[self.gguf_type]
        return torch.from_numpy(gguf.quants.dequantize(data.numpy(), kind))

    def values(self, rows: np.ndarray) -> torch.Tensor:
        """float32 [rows, columns]. A row's bits do not depend on the others."""
        if not len(rows):
            return torch.empty(0, self.shape[1])
        data, *scales = self.stored(rows)
        values = self._decoded(data)
        return values * scales[0].float().index_select(1, self.groups) if scales else values


class TableSource(Source):
    """Stands for a table in a state dict, and as its module's `weight`. Details: the Table."""

    write_error = "This table stays in its files. Assign a new nn.Parameter to replace it."

    @classmethod
    def of(cls, table: Table) -> "TableSource":
        return cls(table.shape, table)

    def materialize(self) -> torch.Tensor:
        table: Table = self.details[0]
        with table.read_once(random_reads=False):
            return table.values(np.arange(table.shape[0]))


class MappedEmbedding(nn.Module):
    _lowbit_table: Table

    @property
    def table(self) -> Table:
        return self._lowbit_table

    @property
    def weight(self) -> TableSource:
        return TableSource.of(self.table)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        table = self._lowbit_table
        values = table.values(input.cpu().numpy().ravel())
        return values.view(*input.shape, table.shape[1]).to(input.device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":  # with a weight of its own, the module is its stock self again
            restore(self)
            del self.table_digest
            setattr(self, name, value)
        else:
            super().__setattr__(name, value)


def install_table(module: nn.Embedding, table: Table) -> None:
    """Raises ValueError if it does not fit."""
    needed = module.num_embeddings, module.embedding_dim
    if table.shape != needed:
        raise ValueError(f"it has shape {table.shape} where {needed} is needed")
    extend(module, MappedEmbedding)
    module._parameters["weight"] = None
    # A model's fingerprint covers its modules' plain attributes.
    vars(module).update(_lowbit_table=table, table_digest=table.digest, _is_hf_initialized=True)


def table_modules(model: nn.Module) -> dict[str, Any]:
    """Those that should be mapped, whether or not they are yet."""
    return {
        name: module
        for name, module in model.named_modules()
        if name.endswith(TABLE_NAME) and isinstance(module, nn.Embedding)
    }


def mapped_tables(model: nn.Module) -> dict[str, Table]:
    return {n: m.table for n, m in model.named_modules() if isinstance(m, MappedEmbedding)}


def adopt_tables(model: nn.Module) -> None:
    """Makes tables of the float parameters and stand-ins that a loaded model has in their place."""
    for module in table_modules(model).values():
        weight = module._parameters["weight"]
        if isinstance(weight, TableSource):
            install_table(module, weight.details[0])
        elif weight is not None and weight.is_floating_point():
            install_table(module, Table([Shard(weight.detach())], is_in_files=False))
