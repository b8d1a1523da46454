"""The operations of packed modules, on whichever device holds the weight.

They are also `torch.ops.lowbit_llm.*`. That costs a dispatch, so only compilers go that way.
"""

from typing import Any

import torch

from ..formats import PackedWeight
from .probe import NATIVE, backend_of


def _linear(weight: PackedWeight, inputs: torch.Tensor) -> torch.Tensor:
    backend = backend_of(weight)
    if backend is NATIVE and inputs.is_cpu:
        return backend.linear(weight, inputs)
    if inputs.shape[-1:] != (weight.columns,) or not inputs.is_floating_point():
        raise ValueError(
            f"this layer takes {weight.columns} floats, not {inputs.dtype} {tuple(inputs.shape)}"
        )
    rows = inputs.reshape(-1, weight.columns).to(weight.data.device, torch.float32)
    output = backend.linear(weight, rows) if len(rows) else rows.new_empty(0, weight.rows)
    return output.to(inputs.device).reshape(*inputs.shape[:-1], weight.rows)


def _input_gradient(weight: PackedWeight, gradient: torch.Tensor) -> torch.Tensor:
    rows = gradient.reshape(-1, weight.rows).to(weight.data.device, torch.float32)
    output = backend_of(weight).input_gradient(weight, rows)
    return output.to(gradient.device).view(*gradient.shape[:-1], weight.columns)


class _Differentiable(torch.autograd.Function):
    """Treats the rounding of activations as the identity, and keeps no activation."""

    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, weight: PackedWeight) -> torch.Tensor:
        context.weight = weight
        return _linear(weight, inputs)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _input_gradient(context.weight, gradient), None


def linear(weight: PackedWeight, inputs: torch.Tensor) -> torch.Tensor:
    """inputs [..., columns] to float32 [..., rows]."""
    if inputs.requires_grad and torch.is_grad_enabled():
        return _Differentiable.apply(inputs, weight)  # type: ignore[no-any-return]
    return _linear(weight, inputs)


def embedding(weight: PackedWeight, ids: torch.Tensor) -> torch.Tensor:
    """ids [...] to float32 [..., columns]."""
    backend = backend_of(weight)
    if backend is NATIVE and ids.is_cpu:
        return backend.rows(weight, ids)
    if ids.is_floating_point():
        raise TypeError(f"token ids must be integers, not {ids.dtype}")
    flat = ids.reshape(-1).to(weight.data.device, torch.long)
    output = backend.rows(weight, flat) if len(flat) else torch.empty(0, weight.columns)
    return output.to(ids.device).reshape(*ids.shape, weight.columns)


def decode(weight: PackedWeight) -> torch.Tensor:
    """float32 [rows, columns]."""
    return backend_of(weight).values(weight).contiguous()


@torch.library.custom_op("lowbit_llm::linear", mutates_args=())
def linear_op(inputs: torch.Tensor, packed: torch.Tensor) -> torch.Tensor:
    return _linear(PackedWeight.of(packed), inputs).contiguous()


@torch.library.custom_op("lowbit_llm::input_gradient", mutates_args=())
def _input_gradient_op(gradient: torch.Tensor, packed: torch.Tensor, columns: int) -> torch.Tensor:
    return _input_gradient(PackedWeight.of(packed), gradient)


@torch.library.custom_op("lowbit_llm::embedding", mutates_args=())
def embedding_op(ids: torch.Tensor, packed: torch.Tensor, columns: int) -> torch.Tensor:
    return embedding(PackedWeight.of(packed), ids).contiguous()


def _floats(like: torch.Tensor, *shape: int) -> torch.Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _remember_weight(ctx: Any, inputs: tuple[torch.Tensor, torch.Tensor], output: Any) -> None:
    ctx.columns = inputs[0].shape[-1]
    ctx.save_for_backward(inputs[1])


linear_op.register_fake(lambda x, packed: _floats(x, *x.shape[:-1], packed.shape[0]))
_input_gradient_op.register_fake(lambda x, packed, columns: _floats(x, *x.shape[:-1], columns))
embedding_op.register_fake(lambda ids, packed, columns: _floats(ids, *ids.shape, columns))
linear_op.register_autograd(
    lambda ctx, gradient: (_input_gradient_op(gradient, *ctx.saved_tensors, ctx.columns), None),
    setup_context=_remember_weight,
)
