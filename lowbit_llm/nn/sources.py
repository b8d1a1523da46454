"""Weights that pass through transformers' loading while they are still in their files."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..formats.rounded import RoundedMatrix, joined, made_alike
from .lazy import LazyTensor


class Source(LazyTensor):
    """Whatever else is done to it gets its exact values, in float32."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.to or (func is torch.Tensor.__getitem__ and args[1] is ...):
            return args[0]
        # With these, transformers' conversions split merged projections and turn stacks.
        first: Any = args[0] if args else None
        if func is torch.chunk and kwargs == {"dim": 0} and first.dim() == 2:
            return tuple(rows_of(first, rows) for rows in torch.arange(len(first)).chunk(args[1]))
        is_turn = func is torch.transpose and kwargs == {"dim0": 1, "dim1": 2}
        if is_turn and isinstance(first, ExpertsSource):
            pieces, transposed, interleaved = first.details
            return ExpertsSource.of(pieces, not transposed, interleaved)
        return super().__torch_function__(func, types, args, kwargs)


class RoundedSource(Source):
    """Details: the RoundedMatrix."""

    @classmethod
    def of(cls, matrix: RoundedMatrix) -> "RoundedSource":
        return cls((matrix.rows, matrix.columns), matrix)

    @property
    def matrix(self) -> RoundedMatrix:
        return self.details[0]  # type: ignore[no-any-return]

    def materialize(self) -> torch.Tensor:
        return self.matrix.values()


class ComputedSource(Source):
    """A matrix that no format holds exactly.

    Details: a function that gives it, what it is stored as, the format to round it to, and a
    function that drops its file's pages from memory.
    """

    @classmethod
    def of(
        cls,
        shape: tuple[int, ...],
        values: Callable[[], torch.Tensor],
        stored_as: str,
        format: str,
        release: Callable[[], None] = lambda: None,
    ) -> "ComputedSource":
        return cls(shape, values, stored_as, format, release)

    def materialize(self) -> torch.Tensor:
        values, _, _, release = self.details
        matrix: torch.Tensor = values()
        release()
        return matrix


class TransposedSource(Source):
    """Details: a source [outputs, inputs], for a module that holds [inputs, outputs]."""

    @classmethod
    def of(cls, matrix: torch.Tensor) -> "TransposedSource":
        return cls(matrix.shape[::-1], matrix)

    def materialize(self) -> torch.Tensor:
        return self.details[0].materialize().T.contiguous()  # type: ignore[no-any-return]


def rows_of(matrix: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Some rows of a source or a tensor."""
    if isinstance(matrix, RoundedSource):
        return RoundedSource.of(matrix.matrix.select(rows))
    if isinstance(matrix, ComputedSource):
        values, *rest = matrix.details
        return ComputedSource.of((len(rows), matrix.shape[1]), lambda: values()[rows], *rest)
    is_run = bool((rows.diff() == 1).all())
    return matrix[int(rows[0]) : int(rows[-1]) + 1] if is_run else matrix[rows]


def stacked_rows(matrices: Sequence[torch.Tensor]) -> torch.Tensor:
    """Sources or tensors, one below the other."""
    if not any(isinstance(matrix, Source) for matrix in matrices):
        return torch.cat(list(matrices))
    rounded = [matrix.matrix for matrix in matrices if isinstance(matrix, RoundedSource)]
    if len(rounded) == len(matrices) and (alike := made_alike(rounded)):
        return RoundedSource.of(joined(alike))
    shape = sum(map(len, matrices)), matrices[0].shape[1]
    return ComputedSource.of(shape, lambda: torch.cat(list(matrices)), "mixed formats", "sym_int8")


def interleave_halves(values: torch.Tensor, dim: int) -> torch.Tensor:
    """Along a dimension that is counted from the front."""
    return torch.stack(values.chunk(2, dim), dim + 1).flatten(dim, dim + 1)


def to_stock_layout(stack: torch.Tensor, transposed: bool, interleaved: bool) -> torch.Tensor:
    """From [experts, outputs, inputs], with gate above up."""
    stack = interleave_halves(stack, 1) if interleaved else stack
    return stack.mT.contiguous() if transposed else stack


class ExpertsSource(Source):
    """Details: each expert's pieces [outputs, inputs], and the module's layout as two flags."""

    @classmethod
    def of(
        cls,
        pieces: Sequence[Sequence[torch.Tensor]],
        transposed: bool = False,
        interleaved: bool = False,
    ) -> "ExpertsSource":
        if len({tuple(piece.shape for piece in each) for each in pieces}) != 1:
            raise ValueError("The experts of a layer differ in shape. Download the model again.")
        shape = sum(map(len, pieces[0])), pieces[0][0].shape[1]
        return cls(
            (len(pieces), *shape[:: -1 if transposed else 1]), pieces, transposed, interleaved
        )

    def materialize(self) -> torch.Tensor:
        pieces, *layout = self.details
        return to_stock_layout(torch.stack([torch.cat(each).float() for each in pieces]), *layout)
