"""Gives a packed weight other values."""

import torch
import torch.nn.functional as F

from ..kernels.matrix import quantize_rows
from ..kernels.structs import GROUP_SIZE
from .packed import PackedWeight
from .panels import from_panels, to_panels
from .reference import rotate
from .table import Format


def rounded_anew(old: PackedWeight, format: Format, values: torch.Tensor) -> PackedWeight:
    """With new scales, and with what calibration found where the format can use it."""
    scale = old.input_scale[: old.columns]
    if old.input_order is not None or old.format.rotated > format.rotated:
        scale = scale.median().expand(old.columns)
    new = PackedWeight.allocate(format, old.rows, scale)
    quantize_rows(new.struct, format.targets, values.contiguous(), 0)
    return new.seal()


def nudged(old: PackedWeight, change: torch.Tensor) -> PackedWeight:
    """Adds a change [rows, columns] that is smaller than a step, and keeps the scales.

    The nearest level would be the old one everywhere. Instead each weight moves to its neighbour
    with a chance in proportion to its change, so that sums over many weights get all of it.
    """
    format, fields = old.format, from_panels(old.format, old.panels, old.groups)
    change = change if old.input_order is None else change[:, old.input_order]
    rows, columns = fields.codes.shape
    change = F.pad(change, (0, columns - old.columns, 0, rows - old.rows)) / old.input_scale
    if format.rotated:
        change = rotate(change.unflatten(1, (-1, GROUP_SIZE))).flatten(1)
    scales = fields.scales_and_minimums(format)[0].repeat_interleave(GROUP_SIZE // format.parts, 1)
    table = torch.tensor(format.levels, dtype=torch.float32)
    wanted = table[fields.codes.int()] + torch.where(scales == 0, 0, change / scales)
    levels, codes = table.sort()
    above = torch.bucketize(wanted, levels).clamp(1, len(levels) - 1)
    chance = (wanted - levels[above - 1]) / (levels[above] - levels[above - 1])
    draws = torch.rand(rows, columns, generator=torch.Generator().manual_seed(0))
    chosen = codes[above - 1 + (draws < chance)].to(torch.uint8)
    new = PackedWeight.parse(old.data.clone())
    new.panels.copy_(to_panels(format, fields._replace(codes=chosen)))
    return new.seal()
