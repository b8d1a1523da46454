"""Between the bytes of panels and plain tensors of codes and scales."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..kernels.structs import GROUP_SIZE, GROUPS_PER_FACTOR, PANEL_ROWS, Minimum, ScaleType
from .packed import PackedWeight
from .table import Format

_SCALE_DTYPES = {
    ScaleType.HALF: torch.float16,
    ScaleType.FLOAT: torch.float32,
    ScaleType.BYTE: torch.int8,
    ScaleType.EXPONENT: torch.int8,
}
_QUADS_PER_STEP = {2: 4, 3: 8, 4: 2, 5: 8, 6: 4, 8: 1}


class Fields(NamedTuple):
    """Rows of a weight. The last dimension of `scales` and `factors` is scale, then minimum."""

    codes: torch.Tensor  # uint8 [rows, columns]
    scales: torch.Tensor  # [rows, parts of all groups, 1 or 2]
    factors: torch.Tensor | None = None  # float16 [rows, runs of four groups, 1 or 2]

    def scales_and_minimums(self, format: Format) -> tuple[torch.Tensor, torch.Tensor]:
        """Each float32 [rows, parts of all groups]."""
        values = self.scales.float()
        if format.scale_type == ScaleType.EXPONENT:
            values = torch.exp2(values)
        if self.factors is not None:
            factors = self.factors.float().repeat_interleave(GROUPS_PER_FACTOR * format.parts, 1)
            values = values * factors[:, : values.shape[1]]
        scales = values[..., 0]
        if format.minimum == Minimum.NONE:
            return scales, torch.zeros_like(scales)
        return scales, values[..., 1] * (scales if format.minimum == Minimum.IN_STEPS else 1)

    def values(self, format: Format) -> torch.Tensor:
        """float32, in the shape of `codes`."""
        size, columns = GROUP_SIZE // format.parts, self.codes.shape[1]
        levels = torch.tensor(format.levels, dtype=torch.float32, device=self.codes.device)
        levels = levels[self.codes.int()]
        levels = F.pad(levels, (0, -columns % size)).unflatten(1, (-1, size))
        scales, minimums = (
            each[:, : levels.shape[1], None] for each in self.scales_and_minimums(format)
        )
        return (levels * scales + minimums).flatten(1)[:, :columns]


def _lines_of(quads: list[torch.Tensor], bits: int) -> list[torch.Tensor]:
    """One step's quads to its lines. csrc/generic/codes.h describes them."""
    if bits == 8:
        return quads
    if bits == 2:
        return [quads[0] | quads[1] << 2 | quads[2] << 4 | quads[3] << 6]
    if bits == 6:
        return [quads[i] | (quads[3] << (6 - 2 * i)) & 0xC0 for i in range(3)]
    lows = [quad & 15 for quad in quads] if bits == 5 else quads
    nibbles = [low | high << 4 for low, high in zip(lows[::2], lows[1::2], strict=True)]
    if bits == 3:
        return [nibbles[i] | (nibbles[3] << (3 - i)) & 0x88 for i in range(3)]
    if bits == 5:
        return [
            *nibbles,
            sum((quad >> 4 << i for i, quad in enumerate(quads[1:], 1)), quads[0] >> 4),
        ]
    return nibbles


def _quads_of(lines: list[torch.Tensor], bits: int) -> list[torch.Tensor]:
    if bits == 8:
        return lines
    if bits == 2:
        return [lines[0] >> shift & 3 for shift in (0, 2, 4, 6)]
    if bits == 6:
        return [
            *(line & 63 for line in lines),
            lines[0] >> 6 | lines[1] >> 6 << 2 | lines[2] >> 6 << 4,
        ]
    if bits == 3:
        fourth = (lines[0] & 0x88) >> 3 | (lines[1] & 0x88) >> 2 | (lines[2] & 0x88) >> 1
        return [line >> shift & 7 for line in (*lines, fourth) for shift in (0, 4)]
    quads = [line >> shift & 15 for line in lines[:4] for shift in (0, 4)]
    return [quad | (lines[4] >> i & 1) << 4 for i, quad in enumerate(quads)] if bits == 5 else quads


def _by_panel(values: torch.Tensor, runs: int, per_run: int) -> torch.Tensor:
    """[rows, at most runs * per_run, fields] to bytes [panels, runs, (field, entry, row)]."""
    values = F.pad(
        values, (0, 0, 0, runs * per_run - values.shape[1], 0, -len(values) % PANEL_ROWS)
    )
    values = values.view(-1, PANEL_ROWS, runs, per_run, values.shape[-1])
    return values.permute(0, 2, 4, 3, 1).contiguous().flatten(2).view(torch.uint8)


def _by_row(data: torch.Tensor, dtype: torch.dtype, fields: int) -> torch.Tensor:
    """The reverse of `_by_panel`."""
    values = data.clone(memory_format=torch.contiguous_format).view(dtype)
    values = values.unflatten(2, (fields, -1, PANEL_ROWS))
    return values.permute(0, 4, 1, 3, 2).flatten(2, 3).flatten(0, 1)


def to_panels(format: Format, fields: Fields) -> torch.Tensor:
    """uint8 [panels, bytes]. Missing rows and columns become zeros."""
    rows, columns = fields.codes.shape
    groups, step = -(-columns // GROUP_SIZE), _QUADS_PER_STEP[format.bits]
    codes = F.pad(fields.codes, (0, -columns % GROUP_SIZE, 0, -rows % PANEL_ROWS)).contiguous()
    # A quad moves as one int32: [quad of the step, panel, group, step, row].
    quads = (
        codes.view(torch.int32)
        .view(-1, PANEL_ROWS, groups, 16 // step, step)
        .permute(4, 0, 2, 3, 1)
    )
    lines = _lines_of(list(quads.contiguous().view(torch.uint8)), format.bits)
    header = _by_panel(fields.scales.to(_SCALE_DTYPES[format.scale_type]), groups, format.parts)
    blocks = torch.cat((header, torch.stack(lines, dim=3).flatten(2)), dim=2)
    if fields.factors is None:
        return blocks.flatten(1)
    runs = -(-groups // GROUPS_PER_FACTOR)
    blocks = F.pad(blocks, (0, 0, 0, -groups % GROUPS_PER_FACTOR)).view(len(blocks), runs, -1)
    panels = torch.cat((_by_panel(fields.factors, runs, 1), blocks), dim=2).flatten(1)
    return panels[:, : format.panel_bytes(groups)]


def from_panels(format: Format, panels: torch.Tensor, groups: int) -> Fields:
    """With the rows and columns that pad the panels."""
    factors = None
    if format.factor_bytes:
        run_bytes = format.panel_bytes(GROUPS_PER_FACTOR)
        runs = F.pad(panels, (0, -panels.shape[1] % run_bytes)).view(len(panels), -1, run_bytes)
        factors = _by_row(runs[..., : format.factor_bytes], torch.float16, format.fields)
        panels = runs[..., format.factor_bytes :].flatten(1)[:, : groups * format.block_bytes]
    blocks = panels.unflatten(1, (groups, -1))
    scales = _by_row(
        blocks[..., : format.header_bytes], _SCALE_DTYPES[format.scale_type], format.fields
    )
    steps = 16 // _QUADS_PER_STEP[format.bits]
    lines = blocks[..., format.header_bytes :].unflatten(2, (steps, -1, PANEL_ROWS, 4))
    quads = torch.stack(_quads_of(list(lines.unbind(3)), format.bits), dim=3)
    return Fields(quads.permute(0, 4, 1, 2, 3, 5).flatten(2).flatten(0, 1), scales, factors)


def random_weight(format: Format, rows: int, columns: int, ordered: bool = False) -> PackedWeight:
    """The same on every call, for probing a device."""
    generator, groups = torch.Generator().manual_seed(0), -(-columns // GROUP_SIZE)

    def draw(lowest: int, above: int, *shape: int) -> torch.Tensor:
        return torch.randint(lowest, above, shape, generator=generator)

    codes = draw(0, len(format.levels), rows, columns).to(torch.uint8)
    scales = draw(-4, 5, rows, groups * format.parts, format.fields)
    factors = draw(1, 9, rows, -(-groups // GROUPS_PER_FACTOR), format.fields).half() / 8
    order = torch.randperm(columns, generator=generator) if ordered else None
    weight = PackedWeight.allocate(format, rows, draw(4, 9, columns) / 8, order)
    fields = Fields(codes, scales, factors if format.factor_bytes else None)
    weight.panels.copy_(to_panels(format, fields))
    return weight.seal()
