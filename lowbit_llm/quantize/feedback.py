"""The coefficients with which a column's rounding error is made up for by later columns.

With inputs X, errors e in a row of weights cost e H e^T, where H = X^T X. Writing H = U D U^T with
U unit upper triangular turns that into a sum of squares, whose term i is D[i] times the square of
e[i] + sum over j < i of e[j] U[j, i]. The kernel rounds column i so as to make that term small.
"""

import torch
import torch.nn.functional as F

from ..formats import FORMATS
from ..formats.reference import rotate
from ..kernels import matrix as kernels
from ..kernels.structs import GROUP_SIZE
from .rounding import choose_input_scale, pack

_BAND_COLUMNS = 256
_SPIKE_RATIO = 4
_ROW_PADDING = 16  # keeps consecutive rows out of the same cache sets


def _add_products(moments: torch.Tensor, by_column: torch.Tensor) -> None:
    """Adds the lower half of by_column @ by_column.T, by our int8 kernel: it is several times
    faster than a float multiply, and its rounding averages out over the tokens."""
    format = FORMATS["sym_int8"]
    packed = pack([[by_column]], format, choose_input_scale([[[by_column]]], format, None))
    matrix = packed.to_struct()
    for start in range(0, len(moments), _BAND_COLUMNS):
        end = matrix.rows = min(start + _BAND_COLUMNS, len(moments))
        moments[start:end, :end] += kernels.linear(matrix, by_column[start:end])


class SecondMoments:
    """H, summed batch by batch, with the last column first. At most two such matrices exist."""

    def __init__(self, columns: int) -> None:
        self._columns, self._tokens = columns + -columns % GROUP_SIZE, 0
        self._sums = torch.zeros(self._columns, self._columns)  # only the lower half counts

    def add(self, inputs: torch.Tensor) -> None:
        """`inputs` are finite, [tokens, columns]."""
        self._tokens += len(inputs)
        for slab in inputs.split(2048):
            slab = F.pad(slab, (0, self._columns - slab.shape[1])).flip(1)
            # A spike would leave no precision for the tokens beside it.
            sizes = torch.linalg.vector_norm(slab, dim=1)
            is_spike = sizes > _SPIKE_RATIO * sizes.median()
            if is_spike.any():
                self._sums.addmm_(slab[is_spike].T, slab[is_spike])
                slab[is_spike] = 0
            _add_products(self._sums, slab.T.contiguous())

    def _as_kernels_see_it(self, input_scale: torch.Tensor) -> torch.Tensor:
        """Scales and rotates the inputs, in place."""
        moments, hadamard = vars(self).pop("_sums"), rotate(torch.eye(GROUP_SIZE)).flip(0, 1)
        scale = F.pad(input_scale, (0, self._columns - len(input_scale))).flip(0)
        for start in range(0, self._columns, GROUP_SIZE):
            own, end = slice(start, start + GROUP_SIZE), start + GROUP_SIZE
            corner = moments[own, own]
            corner.copy_(corner.tril() + corner.tril(-1).T)
            band = moments[own, :end] * scale[own, None] * scale[:end]
            moments[own, :end] = hadamard @ (band.view(-1, GROUP_SIZE) @ hadamard).view(-1, end)
        return moments  # type: ignore[no-any-return]

    def feedback_coefficients(self, input_scale: torch.Tensor) -> torch.Tensor:
        """[padded columns, more]: U^T below the diagonal, and D on it. It uses up the sums."""
        moments, columns = self._as_kernels_see_it(input_scale), self._columns
        # Much of what a sample shows is peculiar to its topics, the more so the shorter it is. With
        # the usual damping of 0.01, feedback raised the error on other text.
        damping = 0.35 + 2 * columns / self._tokens
        moments /= moments.diagonal().median().clamp(min=1e-30)
        while True:
            moments.diagonal().add_(damping)
            lower, failed = torch.linalg.cholesky_ex(moments)
            if not failed:
                break
            del lower
            damping *= 4  # float32 lost a small direction beside a huge one
        del moments
        pivots = lower.diagonal().clone()
        lower /= pivots
        lower.diagonal().copy_(pivots.square())
        coefficients = torch.zeros(columns, columns + _ROW_PADDING)
        for rows, band in zip(
            coefficients.split(GROUP_SIZE), reversed(lower.T.split(GROUP_SIZE)), strict=True
        ):
            rows[:, :columns] = band.flip(0, 1)
        return coefficients
