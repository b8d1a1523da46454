"""The base of modules whose `weight` is packed.

`parameters()` and `state_dict()` give the packed bytes. `module.weight` gives a read-only float32
view of the original shape, because model code casts to `weight.dtype` or multiplies by it.
"""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..formats import PackedWeight
from ..kernels import matrix as kernels
from ..kernels import structs
from .extend import Transient, restore
from .lazy import LazyTensor


def decode(weight: PackedWeight) -> torch.Tensor:
    """float32 [rows, columns]."""
    return kernels.decode_rows(weight.to_struct(), torch.arange(weight.rows, device="cpu"))


class _InputGradient(torch.autograd.Function):
    """Treats the rounding of activations as the identity."""

    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, weight: PackedWeight) -> torch.Tensor:
        context.weight = weight
        return kernels.linear(weight.to_struct(), inputs)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient @ decode(context.weight), None


def packed_linear(
    inputs: torch.Tensor, weight: PackedWeight, matrix: structs.Matrix, bias: torch.Tensor | None
) -> torch.Tensor:
    if inputs.requires_grad and torch.is_grad_enabled():
        output = _InputGradient.apply(inputs, weight)
    else:
        output = kernels.linear(matrix, inputs)
    if bias is not None:
        output = output + bias
    return output if inputs.dtype == output.dtype else output.to(inputs.dtype)


class WeightView(LazyTensor):
    """Details: the packed Parameter, and whether the module stores its weight transposed."""

    write_error = (
        "A low-bit weight cannot be changed in place. Assign a new nn.Parameter to the module's "
        "`weight`, or edit lowbit_llm.dequantize(model) and convert that again."
    )
    _is_param = True
    _is_hf_initialized = True

    def materialize(self) -> torch.Tensor:
        parameter, transposed = self.details
        values = decode(PackedWeight.parse(parameter))
        return values.T.contiguous() if transposed else values

    def data_ptr(self) -> int:
        return int(self.details[0].data_ptr())

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func is F.linear
            and len(args) > 1
            and isinstance(args[1], cls)
            and not args[1].details[1]
        ):
            weight = PackedWeight.parse(args[1].details[0])
            bias = args[2] if len(args) > 2 else (kwargs or {}).get("bias")
            return packed_linear(args[0], weight, weight.to_struct(), bias)
        return super().__torch_function__(func, types, args, kwargs)


# Tied modules give the same view while one is alive, so `a.weight is b.weight` still tells.
_views: weakref.WeakValueDictionary[int, WeightView] = weakref.WeakValueDictionary()


class HoldsPacked(nn.Module):
    def packed_weights(self) -> dict[str, PackedWeight]:
        """By the names of their parameters."""
        raise NotImplementedError

    def unpacked(self, name: str) -> torch.Tensor:
        """The float32 tensor that the stock module would have."""
        raise NotImplementedError


def is_low_bit(model: nn.Module) -> bool:
    return any(isinstance(module, HoldsPacked) for module in model.modules())


class PackedModule(HoldsPacked):
    stores_transposed = False

    _lowbit_parsed: Transient

    def matrix_shape(self) -> tuple[int, int]:
        """Rows (outputs) and columns (inputs), as the module's own fields give them."""
        raise NotImplementedError

    def parsed(self) -> tuple[PackedWeight, structs.Matrix]:
        """The checked weight and its native description, renewed when the tensor changes."""
        parameter = self._parameters["weight"]
        assert parameter is not None
        identity = parameter.data_ptr(), 0 if parameter.is_inference() else parameter._version
        known = self._lowbit_parsed.value
        if known is None or known[0] != identity:
            weight = PackedWeight.parse(parameter)
            if (weight.rows, weight.columns) != self.matrix_shape():
                rows, columns = self.matrix_shape()
                raise ValueError(
                    f"it holds {weight.rows} x {weight.columns} weights "
                    f"where the model needs {rows} x {columns}"
                )
            known = self._lowbit_parsed.value = identity, (weight, weight.to_struct())
        return known[1]

    def packed_weights(self) -> dict[str, PackedWeight]:
        return {"weight": self.parsed()[0]}

    def unpacked(self, name: str) -> torch.Tensor:
        return self.weight.materialize()

    @property
    def weight(self) -> WeightView:
        parameter = self._parameters["weight"]
        view = _views.get(id(parameter))
        if view is None:
            shape = self.matrix_shape()[:: -1 if self.stores_transposed else 1]
            view = _views[id(parameter)] = WeightView(shape, parameter, self.stores_transposed)
        return view

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif isinstance(value, WeightView):
            self._parameters["weight"] = value.details[0]
        elif isinstance(value, nn.Parameter) and value.dtype == torch.int8:
            self._parameters["weight"] = value
        else:
            # With a float weight the module is its stock self again.
            restore(self)
            self.weight = value  # type: ignore[misc]

    def extra_repr(self) -> str:
        rows, columns = self.matrix_shape()
        on_cpu = all(parameter.is_cpu for parameter in self.parameters(recurse=False))
        return f"{rows} x {columns}, {self.parsed()[0].format.name if on_cpu else 'packed'}"
