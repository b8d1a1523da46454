"""Packs one float matrix, in slabs, so that the source never has to be resident as a whole."""

from collections.abc import Container, Sequence

import torch
from torch import nn

from ..formats import Format, PackedWeight
from ..kernels import matrix as kernels
from ..kernels.library import NotFiniteError
from ..kernels.memory import evict, is_file_backed
from ..kernels.structs import PANEL_ROWS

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


def column_power(matrix: torch.Tensor) -> torch.Tensor:
    """Each column's mean square, from runs of rows spread over the matrix."""
    step = max(_RUN_ROWS, len(matrix) // _SAMPLED_RUNS)
    runs = [matrix[start : start + _RUN_ROWS] for start in range(0, len(matrix), step)]
    return sum(run.float().square().sum(0) for run in runs) / sum(map(len, runs))  # type: ignore[return-value]


def choose_input_scale(
    matrices: Sequence[torch.Tensor], format: Format, input_power: torch.Tensor | None
) -> torch.Tensor:
    """What inputs are multiplied by, and the matrices' columns divided by, before rounding.

    A rotated group's rounding error spreads evenly over its columns. The error in the output is
    then least when each column's weights and inputs are balanced in size, hence the fourth root.
    """
    # The quantizer itself names a weight that is not finite.
    powers = (
        torch.stack([column_power(matrix) for matrix in matrices]).double().nan_to_num(1.0, 1.0)
    )
    if not powers.any():
        return torch.ones(powers.shape[1])
    # Each matrix counts alike, whatever the size of its weights.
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
    matrix: torch.Tensor,
    format: Format,
    input_scale: torch.Tensor,
    name: str = "The weight",
    consume: bool = False,
) -> PackedWeight:
    """With `consume`, a matrix that is a view of a file leaves memory as it is read."""
    consume = consume and is_file_backed(matrix)
    rows, columns = matrix.shape
    packed = PackedWeight.allocate(format, rows, input_scale)
    struct = packed.to_struct()
    slab_rows = PANEL_ROWS * max(
        4 * torch.get_num_threads(), _SLAB_ELEMENTS // columns // PANEL_ROWS
    )
    for first in range(0, rows, slab_rows):
        slab = matrix[first : first + slab_rows]
        try:
            kernels.quantize_rows(struct, format.targets, slab.float().contiguous(), first)
        except NotFiniteError:
            raise not_finite_error(name) from None
        if consume:
            # From the start, because reading one slab maps pages of the one before it again.
            evict(matrix[: first + slab_rows])
    if consume:
        evict(matrix.T)
    return packed
