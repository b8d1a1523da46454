"""Weights that pass through transformers' loading while they are still in their files."""

from collections.abc import Sequence
from typing import Any

import torch

from ..formats.rounded import RoundedMatrix
from .lazy import LazyTensor


class Source(LazyTensor):
    """Whatever else is done to it gets its exact values, in float32."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.to or (func is torch.Tensor.__getitem__ and args[1] is ...):
            return args[0]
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
