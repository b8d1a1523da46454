"""A matrix that another program rounded, read from its file a few rows at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from ..kernels.library import NotFiniteError
from ..kernels.structs import PANEL_ROWS, ScaleType
from .packed import PackedWeight
from .panels import Fields, to_panels
from .table import Format

_SLAB_ELEMENTS = 1 << 20


@dataclass(frozen=True, eq=False)
class RoundedMatrix:
    format: Format
    rows: int
    columns: int
    read: Callable[[torch.Tensor], Fields]  # takes row numbers
    multiplier: float = 1.0  # of every weight
    input_order: torch.Tensor | None = None
    release: Callable[[], None] = lambda: None  # drops the file's pages from memory
    notice: str | None = None  # how these values differ from the file's, if they do

    def select(self, rows: torch.Tensor) -> "RoundedMatrix":
        return replace(self, rows=len(rows), read=lambda wanted: self.read(rows[wanted]))

    def values(self) -> torch.Tensor:
        """float32 [rows, columns]."""
        values = self.read(torch.arange(self.rows)).values(self.format) * self.multiplier
        return values if self.input_order is None else values[:, self.input_order.argsort()]

    def with_float_scales(self) -> "RoundedMatrix":
        """The same values, without a multiplier."""

        def read(rows: torch.Tensor) -> Fields:
            fields = self.read(rows)
            scales = fields.scales.float().clone()
            scales[..., 0] *= self.multiplier  # formats with a multiplier have no plain minimum
            return Fields(fields.codes, scales)

        return replace(self, format=self.format.with_float_scales(), read=read, multiplier=1.0)


def made_alike(matrices: Sequence[RoundedMatrix]) -> list[RoundedMatrix] | None:
    """The matrices in one format, so that they can share a packed weight, if there is one."""
    orders = {() if m.input_order is None else tuple(m.input_order.tolist()) for m in matrices}
    if len(orders) > 1:
        return None
    if len({(matrix.format, matrix.multiplier) for matrix in matrices}) == 1:
        return list(matrices)
    if any(matrix.format.scale_type > ScaleType.FLOAT for matrix in matrices):
        return None
    widened = [matrix.with_float_scales() for matrix in matrices]
    return widened if len({matrix.format for matrix in widened}) == 1 else None


def joined(matrices: Sequence[RoundedMatrix]) -> RoundedMatrix:
    """Alike matrices, one below the other."""
    if len(matrices) == 1:
        return matrices[0]

    def read(rows: torch.Tensor) -> Fields:
        parts, start, (ascending, order) = [], 0, rows.sort()
        for matrix in matrices:
            own = ascending[(ascending >= start) & (ascending < start + matrix.rows)] - start
            parts += [matrix.read(own)] if len(own) else []
            start += matrix.rows

        def as_asked(pieces: Sequence[torch.Tensor]) -> torch.Tensor:
            whole = torch.cat(list(pieces))
            return whole if ascending.equal(rows) else whole[order.argsort()]

        codes, scales, factors = zip(*parts, strict=True)
        return Fields(
            as_asked(codes), as_asked(scales), None if factors[0] is None else as_asked(factors)
        )

    def release() -> None:
        for matrix in matrices:
            matrix.release()

    return replace(matrices[0], rows=sum(m.rows for m in matrices), read=read, release=release)


def repack(matrices: Sequence[RoundedMatrix]) -> PackedWeight:
    """Alike matrices of one size, each starting a panel. No value changes."""
    first = matrices[0]
    panels = -(-first.rows // PANEL_ROWS)
    rows = first.rows if len(matrices) == 1 else len(matrices) * panels * PANEL_ROWS
    input_scale = torch.full((first.columns,), first.multiplier)
    weight = PackedWeight.allocate(first.format, rows, input_scale, first.input_order)
    slab_panels = max(1, _SLAB_ELEMENTS // first.columns // PANEL_ROWS)
    for matrix, target in zip(matrices, weight.panels.split(panels), strict=True):
        slabs = torch.arange(matrix.rows).split(slab_panels * PANEL_ROWS)
        for slab, slab_target in zip(slabs, target.split(slab_panels), strict=True):
            fields = matrix.read(slab)
            floats = fields.scales if fields.factors is None else fields.factors
            # The largest exponent marks NaN.
            is_nan = matrix.format.scale_type == ScaleType.EXPONENT and (floats == 127).any()
            if is_nan or not (floats.isfinite().all() and input_scale[0].isfinite()):
                raise NotFiniteError
            slab_target.copy_(to_panels(matrix.format, fields))
        matrix.release()
    return weight.seal()
