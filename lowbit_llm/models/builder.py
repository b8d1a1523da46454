"""Builds the ops of a decoder layer from its modules, for the functions in `families/`."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from torch import nn

from ..devices.probe import NATIVE, backend_of
from ..kernels.structs import HIDDEN_BUFFER, LOGITS_BUFFER, Activation
from ..nn.activations import native_activation
from ..nn.experts import LowBitExperts
from ..nn.extend import stock_class
from ..nn.layers import LowBitLinear
from ..ops import definitions as ops
from ..ops.definitions import Slice
from ..state.layout import KV, Layout
from .family import Family
from .lora import is_lora, lora_factors
from .watch import Watch, Watched

_FIRST_FREE_BUFFER = max(HIDDEN_BUFFER, LOGITS_BUFFER) + 1


def is_stock(module: nn.Module) -> bool:
    """Whether its class comes from the libraries whose behaviour the family files state."""
    return stock_class(module).__module__.startswith(("transformers.", "torch."))


@dataclass
class Pending:
    """Rows that no op has written yet, so that the op can add them straight to the residual."""

    width: int
    write: Callable[[Slice, bool], None]  # to a destination, adding to it or not
    # For a norm of other rows, which a projection can compute in passing.
    norm_of: tuple[Slice, ops.Norm] | None = None


Rows = Slice | Pending


class Builder:
    """For one layer. It goes on past what cannot be fused, and `problem` has the first reason.

    So the ops of a model that is not converted yet still show which projections belong together.
    """

    def __init__(
        self, family: Family, config: Any, layout: Layout, index: int, watch: Watch | None = None
    ) -> None:
        self.family, self.layout, self.index, self._watch = family, layout, index, watch
        self.config: Any = Watched(config, "config", watch)
        self.hidden = Slice(HIDDEN_BUFFER, 0, self.config.hidden_size)
        self.ops: list[ops.Op] = []
        self.problem: str | None = None
        self.gates: list[str] = []  # the names of small projections that steer many outputs
        self._free_buffer, self._is_last = _FIRST_FREE_BUFFER, False
        self._adapted: set[str] = set()

    def build(self, layer: nn.Module, is_last: bool = False) -> "Builder":
        self._is_last = is_last
        if elsewhere := [tensor.device for tensor in layer.parameters() if not tensor.is_cpu]:
            self.refuse(f"it is on {elsewhere[0]}")
        try:
            self.family.layer(self, Watched(layer, "", self._watch))
        except (AttributeError, ValueError) as error:
            self.refuse(str(error))
        for path, module in layer.named_modules():
            if not (is_stock(module) or path in self._adapted) or "forward" in vars(module):
                self.problem = f"its {path or 'forward'} has been replaced or wrapped"
                break
        return self

    def refuse(self, reason: str) -> None:
        self.problem = self.problem or reason

    def kv_spec(self, window: int | None = None) -> KV:
        config = self.config
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return KV(config.num_key_value_heads, size, min(window or 0, 2**31 - 1))

    def new_rows(self, width: int) -> Slice:
        """They last until the next `residual`."""
        self._free_buffer += 1
        return Slice(self._free_buffer - 1, 0, width)

    def rows(self, value: Rows) -> Slice:
        if isinstance(value, Slice):
            return value
        rows = self.new_rows(value.width)
        value.write(rows, False)
        return rows

    def residual(self, update: Pending) -> None:
        update.write(self.hidden, True)
        self._free_buffer = _FIRST_FREE_BUFFER

    def end_of_state(self) -> None:
        """After a layer's last write to its stores. The model's last layer then drops tokens."""
        if self._is_last:
            self.ops.append(ops.Select(self._free_buffer))

    def linear(self, module: Any) -> ops.Linear:
        name, linear, lora = module.path, module.target, None
        if is_lora(linear):
            self._adapted.add(name)
            try:
                lora = lora_factors(linear)
            except ValueError as error:
                self.refuse(str(error))
            linear = linear.base_layer
        weight = None
        if not isinstance(linear, LowBitLinear):
            self.refuse(f"its {name} is not low-bit")
        elif self.problem is None:
            weight = linear.parsed()
            if (backend := backend_of(weight)) is not NATIVE:
                self.refuse(f"its {name} runs on the {backend.name} back end")
        return ops.Linear(name, module.out_features, module.in_features, weight, linear.bias, lora)

    def experts(self, module: Any, per_token: int) -> ops.Experts:
        if not isinstance(module.target, LowBitExperts):
            raise ValueError(f"its {module.path} are not low-bit")
        described, parsed = module.target.describe(per_token)
        gate_up, down = (
            ops.Linear(
                f"{module.path}.{name}", weight.rows, weight.columns, weight, parsed.biases[name]
            )
            for name, weight in parsed.weights.items()
        )
        sizes = described.count, per_token, described.hidden_size
        return ops.Experts(gate_up, down, *sizes, Activation(described.activation))

    def activation(self, module: Any) -> Activation:
        try:
            return native_activation(module.target)
        except ValueError as error:
            self.refuse(str(error))
            return Activation.SILU

    def rms_norm(self, module: Any, is_gated: bool = False) -> ops.Norm:
        """A gated norm multiplies by its plain weight in every family."""
        kind = "RMSNormGated" if is_gated else "RMSNorm"
        if not type(module.target).__name__.endswith(kind) or module.weight is None:
            raise ValueError(f"its {module.path} is not a weighted RMS norm")
        epsilon = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
        offset = 0.0 if is_gated else self.family.norm_weight_offset
        return ops.Norm(module.weight, float(epsilon), offset)

    def norm(self, value: Rows, module: Any) -> Pending:
        source, norm = self.rows(value), self.rms_norm(module)

        def write(destination: Slice, accumulate: bool) -> None:
            self.ops.append(ops.Normalize(source, norm, None, destination, accumulate))

        return Pending(source.size, write, (source, norm))

    def source_of(self, value: Rows) -> tuple[Slice, ops.Norm | None]:
        """For an op that normalizes its own input."""
        return (
            value.norm_of
            if isinstance(value, Pending) and value.norm_of
            else (self.rows(value), None)
        )

    def project(self, value: Rows, *modules: Any) -> Pending:
        """The outputs of the modules, side by side."""
        (source, norm), weights = self.source_of(value), tuple(map(self.linear, modules))

        def write(destination: Slice, accumulate: bool) -> None:
            self.ops.append(ops.Project(source, norm, weights, destination, accumulate))

        return Pending(sum(each.rows for each in weights), write)

    def project_with_gates(self, value: Rows, modules: list[Any], gates: list[Any]) -> Slice:
        """As `project`. The gates come last; they are small, and may have been left in float."""

        def is_float(module: Any) -> bool:
            is_plain = type(module.target) is nn.Linear and module.bias is None
            return is_plain and module in gates and self.problem is None

        self.gates += [gate.path for gate in gates]
        if not any(map(is_float, gates)):
            return self.rows(self.project(value, *modules, *gates))
        source, offset = self.rows(value), 0
        output = self.new_rows(sum(each.out_features for each in modules + gates))
        for in_float, run in groupby(modules + gates, is_float):
            for together in [[each] for each in run] if in_float else [list(run)]:
                part = Slice(output.buffer, offset, sum(each.out_features for each in together))
                offset += part.size
                if in_float:
                    self.ops.append(ops.FloatProject(source, together[0].weight, part))
                else:
                    self.project(source, *together).write(part, False)
        return output
