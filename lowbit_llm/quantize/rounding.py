"""Packs float matrices, in slabs, so that the source never has to be resident as a whole."""

from collections.abc import Container, Sequence

import torch
import torch.nn.functional as F
from torch import nn

from ..formats import Format, PackedWeight
from ..kernels import matrix as kernels
from ..kernels.experts import padded_rows
from ..kernels.library import NotFiniteError
from ..kernels.memory import evict, is_file_backed
from ..kernels.structs import PANEL_ROWS
from ..nn.sources import Source
from .weight import Pieces

_SLAB_ELEMENTS = 1 << 20
_SAMPLED_RUNS, _RUN_ROWS = 8, 128
# Scaled weights are brought to about this size, which puts their float16 scales mid-range.
_TYPICAL_MAGNITUDE = 8.0


def not_finite_error(name: str) -> ValueError:
    return ValueError(
        f"{name} holds NaN, infinity or values far out of scale with the rest. The checkpoint is "
        "probably damaged: download it again."
    )


def require_finite(model: nn.Module, skip: Container[int] = ()) -> None:
    """`skip` holds ids of parameters."""
    for name, parameter in model.named_parameters():
        checked = parameter.is_floating_point() and parameter.numel() and id(parameter) not in skip
        if checked and not torch.stack(parameter.detach().aminmax()).isfinite().all():
            raise not_finite_error(name)


def _plain(piece: torch.Tensor) -> torch.Tensor:
    return piece.materialize() if isinstance(piece, Source) else piece


def column_power(pieces: Pieces) -> torch.Tensor:
    """Each column's mean square, from runs of rows spread over the matrices."""
    runs = []
    for matrix in pieces[:: -(-len(pieces) // _SAMPLED_RUNS)]:
        for piece in map(_plain, matrix):
            step = max(_RUN_ROWS, len(piece) * min(len(pieces), _SAMPLED_RUNS) // _SAMPLED_RUNS)
            runs += [
                piece[i : i + _RUN_ROWS].float().square().mean(0)
                for i in range(0, len(piece), step)
            ]
    return torch.stack(runs).mean(0)


def choose_input_scale(
    siblings: Sequence[Pieces], format: Format, input_power: torch.Tensor | None
) -> torch.Tensor:
    """What inputs are multiplied by, and the weights' columns divided by, before rounding.

    A rotated group's rounding error spreads evenly over its columns. The error in the output is
    then least when each column's weights and inputs are balanced in size, hence the fourth root.
    """
    # The quantizer itself names a weight that is not finite.
    powers = torch.stack(list(map(column_power, siblings))).double().nan_to_num(1.0, 1.0)
    if not powers.any():
        return torch.ones(powers.shape[1])
    # Each sibling counts alike, whatever the size of its weights.
    weight_power = (powers / powers.mean(1, keepdim=True)).nan_to_num(0.0).mean(0) * powers.mean()
    scale = torch.ones_like(weight_power)
    if format.rotated:
        # Floors keep a column that the sample found quiet from being given up.
        scale = (weight_power + weight_power.mean() / 100) ** 0.25
        if input_power is not None:
            input_power = input_power.double()
            scale /= (input_power + input_power.median() / 2 + input_power.mean() / 1e6) ** 0.25
    magnitude = (weight_power / scale**2).mean().sqrt()
    # A power of two changes no rounding of the plain formats.
    return (scale * 2 ** (magnitude / _TYPICAL_MAGNITUDE).log2().round()).float()


def pack(
    pieces: Pieces,
    format: Format,
    input_scale: torch.Tensor,
    name: str = "The weight",
    consume: bool = False,
    feedback: torch.Tensor | None = None,
) -> PackedWeight:
    """With `consume`, pieces that are views of a file leave memory as they are read."""
    consume = consume and not isinstance(pieces[0][0], Source) and is_file_backed(pieces[0][0])
    rows, columns = sum(map(len, pieces[0])), len(input_scale)
    rows_each = padded_rows(rows) if len(pieces) > 1 else rows
    packed = PackedWeight.allocate(format, len(pieces) * rows_each, input_scale)
    struct = packed.to_struct()
    slab_rows = PANEL_ROWS * max(
        4 * torch.get_num_threads(), _SLAB_ELEMENTS // columns // PANEL_ROWS
    )
    for index, own in enumerate(pieces):
        is_view = len(own) == 1 and rows == rows_each and not isinstance(own[0], Source)
        matrix = own[0] if is_view else F.pad(torch.cat(own), (0, 0, 0, rows_each - rows))
        for first in range(0, rows_each, slab_rows):
            slab = matrix[first : first + slab_rows].float().contiguous()
            try:
                kernels.quantize_rows(
                    struct, format.targets, slab, index * rows_each + first, feedback
                )
            except NotFiniteError:
                raise not_finite_error(name) from None
            if consume and is_view:
                # From the start, because reading one slab maps pages of the one before it again.
                evict(matrix[: first + slab_rows])
        for piece in own if consume else ():
            if not isinstance(piece, Source) and (len(pieces) == 1 or is_file_backed(piece)):
                evict(piece)
    return packed.seal()
