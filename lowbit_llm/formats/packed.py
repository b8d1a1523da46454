"""A packed weight: one int8 tensor that describes itself and holds its own scales.

Being a single integer tensor, it is tied, saved and mapped like any weight, and no cast rounds it.
"""

import struct
from dataclasses import dataclass

import torch

from ..kernels import structs
from ..kernels.library import float_pointer
from ..kernels.memory import allocate_bytes
from ..kernels.structs import GROUP_SIZE, PANEL_ROWS
from .table import Format, find_format

VERSION = 1
_MAGIC = b"LBIT"
_HEADER = struct.Struct("<4sI16sQQ24x")  # magic, version, format name, rows, columns


def _section_bytes(format: Format, rows: int, columns: int) -> tuple[int, int]:
    """Of the input scales, and of the blocks."""
    groups, panels = -(-columns // GROUP_SIZE), -(-rows // PANEL_ROWS)
    return 4 * groups * GROUP_SIZE, panels * groups * format.block_bytes


def packed_shape(format: Format, rows: int, columns: int) -> tuple[int, int]:
    """The bytes run straight through; the first dimension is `rows` because tying reads it."""
    return rows, -(-(_HEADER.size + sum(_section_bytes(format, rows, columns))) // rows)


@dataclass(frozen=True, eq=False)
class PackedWeight:
    data: torch.Tensor
    format: Format
    rows: int
    columns: int

    @classmethod
    def allocate(cls, format: Format, rows: int, input_scale: torch.Tensor) -> "PackedWeight":
        """A weight whose blocks are still to be written."""
        columns = len(input_scale)
        shape = packed_shape(format, rows, columns)
        data = allocate_bytes(shape[0] * shape[1])
        header = _HEADER.pack(_MAGIC, VERSION, format.name.encode(), rows, columns)
        data[: _HEADER.size] = torch.frombuffer(bytearray(header), dtype=torch.int8)
        scale_bytes, block_bytes = _section_bytes(format, rows, columns)
        scales = data[_HEADER.size :][:scale_bytes].view(torch.float32)
        scales[:columns], scales[columns:] = input_scale, 1.0
        data[_HEADER.size + scale_bytes + block_bytes :] = 0
        return cls(data.view(shape), format, rows, columns)

    @classmethod
    def parse(cls, data: torch.Tensor) -> "PackedWeight":
        """Raises ValueError unless the kernels can safely read all of `data`."""
        if not data.is_cpu:
            raise ValueError(f"it is on {data.device}, and low-bit layers run on the CPU")
        if data.dtype != torch.int8 or not data.is_contiguous() or data.numel() < _HEADER.size:
            raise ValueError("it is not a packed weight")
        data = data.detach()
        header = data.view(-1)[: _HEADER.size].view(torch.uint8).tolist()
        magic, version, name, rows, columns = _HEADER.unpack(bytes(header))
        if magic != _MAGIC:
            raise ValueError("its header is damaged")
        if version != VERSION:
            raise ValueError(f"it has format version {version}; upgrade lowbit_llm to read it")
        format = find_format(name.rstrip(b"\0").decode(errors="replace"))
        if rows == 0 or columns == 0 or data.shape != packed_shape(format, rows, columns):
            raise ValueError(f"shape {tuple(data.shape)} cannot hold {rows} x {columns} weights")
        # Kernels read the input scales as floats, and a mapped file need not align them.
        return cls(data.clone() if data.data_ptr() % 4 else data, format, rows, columns)

    @property
    def input_scale(self) -> torch.Tensor:
        """float32 [columns, padded to a whole group]."""
        size = _section_bytes(self.format, self.rows, self.columns)[0]
        return self.data.view(-1)[_HEADER.size :][:size].clone().view(torch.float32)

    @property
    def blocks(self) -> torch.Tensor:
        """uint8 [panels, groups, block bytes], a view."""
        scale_bytes, block_bytes = _section_bytes(self.format, self.rows, self.columns)
        blocks = self.data.view(-1)[_HEADER.size + scale_bytes :][:block_bytes].view(torch.uint8)
        return blocks.view(-(-self.rows // PANEL_ROWS), -1, self.format.block_bytes)

    def to_struct(self, bias: torch.Tensor | None = None) -> structs.Matrix:
        """Valid while this weight and the bias are alive."""
        input_scale = self.data.data_ptr() + _HEADER.size
        panels = input_scale + _section_bytes(self.format, self.rows, self.columns)[0]
        bias_pointer = None if bias is None else float_pointer(bias, self.rows)
        return structs.Matrix(
            self.format.to_struct(), self.rows, self.columns, input_scale, panels, bias_pointer
        )
