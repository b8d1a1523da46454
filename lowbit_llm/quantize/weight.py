"""One weight that is to be packed."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..checkpoints.spill import Spill
from ..formats import Format, PackedWeight, packed_shape
from ..formats.rounded import RoundedMatrix, joined, made_alike
from ..kernels.experts import padded_rows
from ..nn.experts import install_packed_stack
from ..nn.layers import float_matrix, install_packed
from ..nn.sources import ExpertsSource, RoundedSource, Source
from ..nn.stacks import float_pieces, stack_names, stack_shape

# One matrix for each expert, or just one; each is pieces [outputs, inputs], one below the other.
Pieces = list[list[torch.Tensor]]


@dataclass(eq=False)
class Weight:
    """A matrix with every module that is tied to it, or a stack of experts."""

    name: str
    modules: list[nn.Module]
    format: Format
    # The same for all weights that take the same input. They share an input scale, so that a fused
    # layer rounds that input once.
    input_name: str
    # The user chose the format, so no rule or budget may change it.
    is_pinned: bool = False
    # Where it goes once it is packed. None: it stays in memory.
    spill: Spill | None = None

    def __post_init__(self) -> None:
        self.attribute = self.name.rpartition(".")[2]
        first = self.modules[0]
        self.is_stack = self.attribute in stack_names(first)
        # Experts, outputs and inputs.
        self.shape: tuple[Any, ...] = (
            stack_shape(first, self.attribute) if self.is_stack else (1, *float_matrix(first).shape)
        )

    @property
    def parameter(self) -> nn.Parameter:
        parameter = self.modules[0]._parameters[self.attribute]
        assert parameter is not None
        return parameter

    def pieces(self) -> Pieces:
        first = self.modules[0]
        return float_pieces(first, self.attribute) if self.is_stack else [[float_matrix(first)]]

    @property
    def is_rounded(self) -> bool:
        """Whether the checkpoint has it in low bits."""
        stored = self.parameter
        return isinstance(
            stored.details[0][0][0] if isinstance(stored, ExpertsSource) else stored, Source
        )

    def rounded_already(self) -> list[RoundedMatrix] | None:
        """The matrices, if the checkpoint has them in one format that we can keep."""
        pieces = [piece for each in self.pieces() for piece in each]
        if not all(isinstance(piece, RoundedSource) for piece in pieces):
            return None
        alike = made_alike([piece.matrix for piece in pieces])  # type: ignore[attr-defined]
        step = len(pieces) // self.shape[0]
        return alike and [joined(alike[i : i + step]) for i in range(0, len(pieces), step)]

    def packed_bytes(self, format: Format) -> int:
        count, rows, columns = self.shape
        return math.prod(
            packed_shape(format, count * padded_rows(rows) if count > 1 else rows, columns)
        )

    def install(self, packed: PackedWeight) -> None:
        data = packed.data if self.spill is None else self.spill.keep(packed.data)
        parameter = nn.Parameter(data, requires_grad=False)
        for module in self.modules:
            if self.is_stack:
                install_packed_stack(module, self.attribute, parameter, self.shape)
            else:
                install_packed(module, parameter)
