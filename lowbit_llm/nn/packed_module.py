"""The base of modules whose `weight` is packed.

`parameters()` and `state_dict()` give the packed bytes. `module.weight` gives a float32 view
of the original shape, because model code casts to `weight.dtype` or multiplies by it.
"""

import warnings
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from ..devices import operations
from ..formats import FORMATS, Format, PackedWeight
from ..formats.revise import nudged, rounded_anew
from .extend import restore
from .lazy import LazyTensor

# Relative to the weights. Rounding to 4 bits adds 0.08, and the loss grows with the square.
_MOST_NOISE = 0.015


def finish_linear(
    inputs: torch.Tensor, output: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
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
        values = operations.decode(PackedWeight.of(parameter))
        return values.T.contiguous() if transposed else values

    def _on_cpu(self) -> PackedWeight:
        return PackedWeight.parse(self.details[0].cpu())

    def _store(self, weight: PackedWeight) -> None:
        self.details[0].data = weight.data.to(self.details[0].device)

    def round_into(self, format: Format) -> None:
        old = self._on_cpu()
        if format != old.format:
            self._store(rounded_anew(old, format, operations.decode(old)))

    # These are the writes by which PEFT merges an adapter.

    def copy_(self, values: torch.Tensor, non_blocking: bool = False) -> "WeightView":  # type: ignore[override]
        old, values = self._on_cpu(), values.detach().to("cpu", torch.float32).expand(self.shape)
        before, values = operations.decode(old), values.T if self.details[1] else values
        change = values - before
        if not change.isfinite().all():
            raise ValueError("The new weights hold NaN or infinity. The weight is unchanged.")
        new = nudged(old, change)
        error = operations.decode(new) - values
        # Much is lost to the ends of the levels if the change is large.
        if error.norm() > _MOST_NOISE * values.norm() and change.norm() > error.norm():
            new = rounded_anew(old, old.format if old.format.targets else FORMATS["int8"], values)
            error = operations.decode(new) - values
        self._store(new)
        if error.norm() > _MOST_NOISE * values.norm():
            warnings.warn(
                "Changed low-bit weights were rounded again, which costs quality. To merge an "
                "adapter without that, load the model again and use lowbit_llm.merge_adapter, "
                "which stores the merged weights in int8.",
                stacklevel=1,
            )
        return self

    def __iadd__(self, change: Any) -> "WeightView":  # type: ignore[override, misc]
        return self.copy_(self.materialize() + change)

    def __isub__(self, change: Any) -> "WeightView":  # type: ignore[override, misc]
        return self.copy_(self.materialize() - change)

    @property
    def data(self) -> torch.Tensor:
        return self

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if values is not self:
            self.copy_(values)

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
            output = operations.linear(PackedWeight.of(args[1].details[0]), args[0])
            bias = args[2] if len(args) > 2 else (kwargs or {}).get("bias")
            return finish_linear(args[0], output, bias)
        return super().__torch_function__(func, types, args, kwargs)


# Tied modules give the same view while one is alive, so `a.weight is b.weight` still tells.
_views: weakref.WeakValueDictionary[int, WeightView] = weakref.WeakValueDictionary()
# By packed parameter, a weak reference to its float twin.
_unpacked = WeakTensorKeyDictionary()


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
    is_head = property(lambda self: vars(self).get("_lowbit_is_head", False))

    def matrix_shape(self) -> tuple[int, int]:
        """Rows (outputs) and columns (inputs), as the module's own fields give them."""
        raise NotImplementedError

    def parsed(self) -> PackedWeight:
        weight = PackedWeight.of(self._parameters["weight"])  # type: ignore[arg-type]
        if (weight.rows, weight.columns) != self.matrix_shape():
            rows, columns = self.matrix_shape()
            raise ValueError(
                f"it holds {weight.rows} x {weight.columns} weights "
                f"where the model needs {rows} x {columns}"
            )
        return weight

    def packed_weights(self) -> dict[str, PackedWeight]:
        return {"weight": self.parsed()}

    def unpacked(self, name: str) -> torch.Tensor:
        return self.weight.materialize()

    def unpack(self) -> None:
        """Makes it a stock float module. Those that were tied are tied again once both are so."""
        packed: Any = self._parameters["weight"]
        if (unpacked := _unpacked.get(packed, lambda: None)()) is None:
            unpacked = nn.Parameter(self.unpacked("weight"), requires_grad=False)
            _unpacked[packed] = weakref.ref(unpacked)
        self.weight = unpacked  # type: ignore[misc]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """An adapter may bring this weight in float."""
        given = state.get(f"{prefix}weight")
        if given is not None and given.is_floating_point() and given.shape == self.weight.shape:
            room: Any = given.new_empty(given.shape, dtype=torch.float32, device=self.weight.device)
            self.weight = nn.Parameter(room, False)  # type: ignore[misc, assignment]
        nn.Module._load_from_state_dict(self, state, prefix, *args)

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
        is_empty = any(parameter.is_meta for parameter in self.parameters(recurse=False))
        return f"{rows} x {columns}, {'packed' if is_empty else self.parsed().format.name}"
