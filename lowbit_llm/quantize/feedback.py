"""The coefficients with which a column's rounding error is made up for by later columns.

With inputs X, errors e in a row of weights cost e H e^T, where H = X^T X. Writing H = U D U^T with
U unit upper triangular turns that into a sum of squares, whose term i is D[i] times the square of
e[i] + sum over j < i of e[j] U[j, i]. The kernel rounds column i so as to make that term small.
"""

import torch
import torch.nn.functional as F

from ..formats.reference import rotate
from ..kernels.structs import GROUP_SIZE

_BAND_COLUMNS = 1024
_ROW_PADDING = 16  # keeps consecutive rows out of the same cache sets


def _second_moments(inputs: torch.Tensor, input_scale: torch.Tensor) -> torch.Tensor:
    """Of inputs [tokens, columns] as the kernels see them, last column first. Lower half only."""
    columns = inputs.shape[1] + -inputs.shape[1] % GROUP_SIZE
    moments, hadamard = torch.zeros(columns, columns), rotate(torch.eye(GROUP_SIZE))
    for slab in inputs.split(2048):
        slab = F.pad(slab * input_scale, (0, columns - slab.shape[1]))
        slab = (slab.view(-1, GROUP_SIZE) @ hadamard).view(-1, columns).flip(1)
        for start in range(0, columns, _BAND_COLUMNS):
            end = start + _BAND_COLUMNS
            moments[start:end, :end].addmm_(slab[:, start:end].T, slab[:, :end])
    return moments


def feedback_coefficients(inputs: torch.Tensor, input_scale: torch.Tensor) -> torch.Tensor:
    """[padded columns, more]: U^T below the diagonal, and D on it."""
    moments = _second_moments(inputs, input_scale)
    columns = len(moments)
    # Few tokens show correlations that other text will not have, so they are trusted less.
    damping = 0.01 + 0.1 * columns / len(inputs)
    moments /= moments.diagonal().median().clamp(min=1e-30)
    while True:
        moments.diagonal().add_(damping)
        lower, failed = torch.linalg.cholesky_ex(moments)
        if not failed:
            break
        damping *= 4  # float32 lost a small direction beside a huge one
    del moments
    pivots = lower.diagonal().clone()
    lower /= pivots
    lower.diagonal().copy_(pivots.square())
    return F.pad(lower.flip(0, 1).T, (0, _ROW_PADDING)).contiguous()
