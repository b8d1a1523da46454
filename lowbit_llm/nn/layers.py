"""Linear, GPT-2's Conv1D and Embedding over packed weights."""

from typing import cast

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..devices import operations
from .extend import extend
from .packed_module import PackedModule, finish_linear
from .sources import TransposedSource


class _PackedProjection(PackedModule):
    def multiply(self, inputs: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling():
            output = operations.linear_op(inputs, self._parameters["weight"])
        else:
            output = operations.linear(self.parsed(), inputs)
        return finish_linear(inputs, output, self._parameters.get("bias"))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.multiply(input)


class LowBitLinear(_PackedProjection):
    in_features: int
    out_features: int

    def matrix_shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features


class LowBitConv1D(_PackedProjection):
    stores_transposed = True
    nf: int
    nx: int

    def matrix_shape(self) -> tuple[int, int]:
        return self.nf, self.nx

    def __repr__(self) -> str:
        return f"Conv1D({self.extra_repr()})"


class LowBitEmbedding(PackedModule):
    num_embeddings: int
    embedding_dim: int

    def matrix_shape(self) -> tuple[int, int]:
        return self.num_embeddings, self.embedding_dim

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return operations.embedding_op(input, self._parameters["weight"], self.embedding_dim)  # type: ignore[no-any-return]
        return operations.embedding(self.parsed(), input)


# A subclass with a forward of its own, such as Gemma's scaled embedding, needs the packed methods
# between itself and the torch class, so that its `super().forward` reaches them.
class _UnderLinear(LowBitLinear, nn.Linear): ...  # type: ignore[misc, override]


class _UnderConv1D(LowBitConv1D, Conv1D): ...


class _UnderEmbedding(LowBitEmbedding, nn.Embedding): ...  # type: ignore[misc, override]


_KINDS: dict[type[nn.Module], tuple[type, type]] = {
    nn.Linear: (LowBitLinear, _UnderLinear),
    Conv1D: (LowBitConv1D, _UnderConv1D),
    nn.Embedding: (LowBitEmbedding, _UnderEmbedding),
}
PACKABLE: tuple[type[nn.Module], ...] = tuple(_KINDS)


def float_matrix(module: nn.Module) -> torch.Tensor:
    """A packable module's float weight as [outputs, inputs]."""
    weight = cast(torch.Tensor, module._parameters["weight"]).detach()
    if isinstance(weight, TransposedSource):
        return cast(torch.Tensor, weight.details[0])
    return weight.T if isinstance(module, Conv1D) else weight


def install_packed(module: nn.Module, packed: nn.Parameter) -> None:
    """Makes a packable module run on `packed`. Raises ValueError if that does not fit."""
    kind = next(kind for kind in _KINDS if isinstance(module, kind))
    over, under = _KINDS[kind]
    if not isinstance(module, PackedModule):
        # Falcon's is a plain one, whose forward would decode the weight to transpose it.
        is_plain = type(module) is kind or type(module).__name__ == "FalconLinear"
        extend(module, over if is_plain else under, override=is_plain)
    assert isinstance(module, PackedModule)
    module._parameters["weight"] = packed
    module.parsed()
