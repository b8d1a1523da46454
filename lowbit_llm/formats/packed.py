"""A packed weight: one int8 tensor that describes itself and holds its own scales.

Being a single integer tensor, it is tied, saved and mapped like any weight, and no cast rounds it.
"""

import zlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from struct import Struct
from typing import Any

import numpy as np
import torch

from ..kernels import structs
from ..kernels.library import float_pointer, has_own_memory
from ..kernels.memory import allocate_bytes, is_paged
from ..kernels.structs import GROUP_SIZE, PANEL_ROWS
from .table import STORED_FORMATS, Format

VERSION = 1
_MAGIC = b"LBIT"
_DESCRIPTION = Struct("<4sI16sQQI")  # magic, version, format, rows, columns, has an order
_CHECKSUMS = Struct("<IQQ")  # of the input scales and order; of the panels, twice
HEADER_BYTES = _DESCRIPTION.size + _CHECKSUMS.size


def _section_bytes(format: Format, rows: int, columns: int, ordered: bool) -> tuple[int, int]:
    """Of the input scales with the input order, and of the panels."""
    groups, panels = -(-columns // GROUP_SIZE), -(-rows // PANEL_ROWS)
    return 4 * groups * GROUP_SIZE * (1 + ordered), panels * format.panel_bytes(groups)


def packed_shape(format: Format, rows: int, columns: int, ordered: bool = False) -> tuple[int, int]:
    """The bytes run straight through; the first dimension is `rows` because tying reads it."""
    return rows, -(-(HEADER_BYTES + sum(_section_bytes(format, rows, columns, ordered))) // rows)


class _Memo:
    """A tensor's parsed form, which a pickle of the tensor leaves behind."""

    identity: Any = None
    weight: "PackedWeight"

    def __reduce__(self) -> tuple[Any, ...]:
        return _Memo, ()


@dataclass(frozen=True, eq=False)
class PackedWeight:
    data: torch.Tensor
    format: Format
    rows: int
    columns: int
    # int32 [columns]: the input that each stored column multiplies. Kernels index with it, so this
    # is a checked copy.
    input_order: torch.Tensor | None = None
    # For a run of another weight's rows.
    whole: "PackedWeight | None" = None
    first_row: int = 0
    # What back ends keep about this weight.
    derived: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "PackedWeight":
        """`parse`, remembered until the tensor moves or is written to."""
        memo = vars(tensor).get("_lowbit_memo") or vars(tensor).setdefault("_lowbit_memo", _Memo())
        identity = tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version
        if memo.identity != identity:
            memo.weight, memo.identity = cls.parse(tensor), identity
        return memo.weight  # type: ignore[no-any-return]

    def to(self, device: torch.device) -> "PackedWeight":
        if device == self.data.device:
            return self
        moved = PackedWeight.parse(self.data.to(device))
        return moved if self.whole is None else moved.part(self.first_row, self.rows)

    def part(self, first_row: int, rows: int) -> "PackedWeight":
        """`first_row` starts a panel."""
        if first_row % PANEL_ROWS or not 0 <= first_row < first_row + rows <= self.rows:
            raise ValueError(f"{rows} rows from {first_row} are not panels of {self.rows} rows")
        start, whole = self.first_row + first_row, self.whole or self
        return replace(self, rows=rows, whole=whole, first_row=start, derived={})

    def with_room_for(self, rows: int, device: torch.device) -> "PackedWeight":
        """One that takes the same inputs, and whose panels are still to be written."""
        ordered = self.input_order is not None
        head = self.data.view(-1)[: (self.whole or self)._panels_at].to("cpu", copy=True)
        description = _MAGIC, VERSION, self.format.name.encode(), rows, self.columns, ordered
        _DESCRIPTION.pack_into(head.numpy().data, 0, *description)
        shape = packed_shape(self.format, rows, self.columns, ordered)
        data = torch.empty(shape, dtype=torch.int8, device=device)
        data.view(-1)[: len(head)].copy_(head)
        return PackedWeight.parse(data)

    @classmethod
    def allocate(
        cls,
        format: Format,
        rows: int,
        input_scale: torch.Tensor,
        input_order: torch.Tensor | None = None,
    ) -> "PackedWeight":
        """A weight whose panels are still to be written, and then sealed."""
        columns, ordered = len(input_scale), input_order is not None
        shape = packed_shape(format, rows, columns, ordered)
        data = allocate_bytes(shape[0] * shape[1])
        description = _DESCRIPTION.pack(
            _MAGIC, VERSION, format.name.encode(), rows, columns, ordered
        )
        input_bytes, panel_bytes = _section_bytes(format, rows, columns, ordered)
        data[: HEADER_BYTES + input_bytes] = data[HEADER_BYTES + input_bytes + panel_bytes :] = 0
        data.numpy()[: _DESCRIPTION.size] = np.frombuffer(description, np.int8)
        inputs = data[HEADER_BYTES:][:input_bytes].view(1 + ordered, -1)
        scales = inputs[0].view(torch.float32)
        scales[:columns], scales[columns:] = input_scale, 1.0
        if input_order is not None:
            inputs[1].view(torch.int32)[:columns] = input_order
        return cls.parse(data.view(shape))

    @classmethod
    def parse(cls, data: torch.Tensor) -> "PackedWeight":
        """Raises ValueError unless the kernels can safely read all of `data`."""
        is_bytes = data.dtype == torch.int8 and data.is_contiguous() and not data.is_meta
        if (
            not is_bytes
            or (data.is_cpu and not has_own_memory(data))
            or data.numel() < HEADER_BYTES
        ):
            raise ValueError("it is not a packed weight")
        data = data.detach()
        header = data.view(-1)[:HEADER_BYTES].cpu().numpy().data
        magic, version, name, rows, columns, ordered = _DESCRIPTION.unpack_from(header)
        if magic != _MAGIC or ordered > 1:
            raise ValueError("its header is damaged")
        name = name.rstrip(b"\0").decode(errors="replace")
        if version != VERSION or name not in STORED_FORMATS:
            raise ValueError(
                f"it has format {name!r}, version {version}; upgrade lowbit_llm to read it"
            )
        format = STORED_FORMATS[name]
        if rows == 0 or columns == 0 or data.shape != packed_shape(format, rows, columns, ordered):
            raise ValueError(f"shape {tuple(data.shape)} cannot hold {rows} x {columns} weights")
        order = None
        if ordered:
            start = HEADER_BYTES + _section_bytes(format, rows, columns, False)[0]
            order = data.view(-1)[start:][: 4 * columns].clone().view(torch.int32)
            if not order.cpu().sort().values.equal(torch.arange(columns, dtype=torch.int32)):
                raise ValueError("its order of inputs is damaged")
        # Kernels read the input scales as floats, and a mapped file need not align them.
        return cls(data.clone() if data.data_ptr() % 4 else data, format, rows, columns, order)

    @property
    def groups(self) -> int:
        return -(-self.columns // GROUP_SIZE)

    @property
    def _panels_at(self) -> int:
        ordered = self.input_order is not None
        return HEADER_BYTES + sum(
            _section_bytes(self.format, self.first_row, self.columns, ordered)
        )

    @cached_property
    def input_scale(self) -> torch.Tensor:
        """float32 [columns, padded to a whole group]."""
        size = 4 * self.groups * GROUP_SIZE
        return self.data.view(-1)[HEADER_BYTES:][:size].clone().view(torch.float32)

    @property
    def panels(self) -> torch.Tensor:
        """uint8 [panels of 16 rows, bytes], a view."""
        count, size = -(-self.rows // PANEL_ROWS), self.format.panel_bytes(self.groups)
        return (
            self.data.view(-1)[self._panels_at :][: count * size]
            .view(torch.uint8)
            .view(count, size)
        )

    def _checksums(self) -> tuple[int, int, int]:
        sums = self.panels.numpy().view("<u4").sum(1, dtype=np.uint64)
        numbered = sums * np.arange(1, len(sums) + 1, dtype=np.uint64)
        inputs = self.data.numpy().reshape(-1)[HEADER_BYTES : self._panels_at]
        return zlib.crc32(inputs.tobytes()), int(sums.sum()), int(numbered.sum())

    def seal(self) -> "PackedWeight":
        """Records checksums. Loading does not compare them: that would read the whole file."""
        _CHECKSUMS.pack_into(self.data.numpy().data, _DESCRIPTION.size, *self._checksums())
        return self

    def damage(self) -> str | None:
        """What has changed since the weight was sealed, if anything has."""
        sealed = _CHECKSUMS.unpack_from(self.data.numpy().data, _DESCRIPTION.size)
        inputs, plain, numbered = (a - b for a, b in zip(self._checksums(), sealed, strict=True))
        if inputs or not (plain or numbered):
            return "its input scales are corrupt" if inputs else None
        # If one panel has changed, the second sum has moved by its number times the first.
        for panel in range(len(self.panels)):
            if (plain * (panel + 1) - numbered) % 2**64 == 0:
                last = min(self.rows, (panel + 1) * PANEL_ROWS) - 1
                return f"a block in rows {panel * PANEL_ROWS} to {last} is corrupt"
        return "several blocks are corrupt"

    def to_struct(self, bias: torch.Tensor | None = None) -> structs.Matrix:
        """Valid while this weight and the bias are alive."""
        if not self.data.is_cpu:
            raise ValueError(f"it is on {self.data.device}")
        start = self.data.data_ptr()
        return structs.Matrix(
            self.format.to_struct(),
            self.rows,
            self.columns,
            start + HEADER_BYTES,
            None if self.input_order is None else self.input_order.data_ptr(),
            start + self._panels_at,
            None if bias is None else float_pointer(bias, self.rows),
            is_paged=is_paged(self.data),
        )

    @cached_property
    def struct(self) -> structs.Matrix:
        return self.to_struct()
