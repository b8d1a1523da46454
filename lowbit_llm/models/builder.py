"""Builds the ops of a decoder layer from its modules, for the functions in `families/`."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from torch import nn

from ..devices.probe import backend_of, executor_on
from ..formats import PackedWeight
from ..kernels.structs import HIDDEN_BUFFER, SIDE_BUFFER, Activation, NormKind
from ..nn.activations import native_activation
from ..nn.extend import stock_class
from ..nn.layers import LowBitLinear
from ..nn.stacks import PackedStacks
from ..ops import definitions as ops
from ..ops.lowering import HOST, Site
from ..ops.operands import Experts, Linear, Norm, Slice
from ..state.layout import Layout
from .family import Family
from .lora import is_lora, lora_factors
from .watch import Watch, Watched

_FIRST_FREE_BUFFER = SIDE_BUFFER + 1


def is_stock(module: nn.Module) -> bool:
    """Whether its class comes from the libraries whose behaviour the family files state."""
    return stock_class(module).__module__.startswith(("transformers.", "torch."))


def is_packed(module: Any) -> bool:
    linear = module.target
    return isinstance(linear.base_layer if is_lora(linear) else linear, LowBitLinear)


@dataclass
class Pending:
    """Rows that no op has written yet, so that the op can add them straight to the residual."""

    width: int
    write: Callable[[Slice, bool], None]  # to a destination, adding to it or not
    # For a norm of other rows, which a projection can compute in passing.
    norm_of: tuple[Slice, Norm] | None = None


Rows = Slice | Pending


@dataclass
class Common:
    """What the builders of one decoder's layers share."""

    family: Family
    config: Any
    decoder: Any
    layout: Layout
    watch: Watch | None = None
    side: dict[str, Slice] = field(default_factory=dict)
    # Layers then run their ops all together or not at all: they pass each other more than their
    # output, or keep a state that their own forwards cannot read.
    is_indivisible: bool = False

    @property
    def side_width(self) -> int:
        return sum(columns.size for columns in self.side.values())


class Builder:
    """For one layer. It goes on past what cannot be fused, and `problem` has the first reason.

    So the ops of a model that is not converted yet still show which projections belong together.
    """

    def __init__(self, common: Common, index: int = 0) -> None:
        self.common, self.family, self.layout = common, common.family, common.layout
        self.config: Any = Watched(common.config, "config", common.watch)
        self.decoder: Any = Watched(common.decoder, "", common.watch)
        self.index, self.hidden = index, Slice(HIDDEN_BUFFER, 0, self.config.hidden_size)
        self.ops: list[ops.Op] = []
        self.problem: str | None = None
        self.is_complete = False  # it has come to the end of the layer
        self.roots: dict[str, nn.Module] = {}  # the layer, and what it uses of the decoder
        self.linears: dict[str, nn.Module] = {}
        # For the quantizer: small weights whose error spreads far, and those that stay in float.
        self.extra_bits: dict[nn.Module, int] = {}
        self.routers: list[nn.Module] = []
        self._free_buffer = _FIRST_FREE_BUFFER
        self.device: torch.device | None = None  # of its weights, once it has seen one
        self._backends: set[str] = set()
        self.offloaded: dict[Experts, nn.Module] = {}  # those on the CPU, if the layer is not

    @property
    def site(self) -> Site:
        if self.device is None:
            return HOST
        return Site(self.device, executor_on(self.device, self._backends))

    def _lies_on(self, device: torch.device) -> None:
        self.device = self.device or device
        if device != self.device:
            self.refuse(f"its weights are on both {self.device} and {device}")
        elif device.type == "meta":
            self.refuse("it is on meta")

    def build(self, layer: nn.Module, describe: Callable[["Builder", Any], object]) -> "Builder":
        self.roots[""] = layer
        # Experts may stay on the CPU while the rest of their layer is elsewhere.
        for owner in (each for each in layer.modules() if not isinstance(each, PackedStacks)):
            for tensor in owner.parameters(recurse=False):
                self._lies_on(tensor.device)
        self.layout.device = self.device or HOST.device
        try:
            describe(self, Watched(layer, "", self.common.watch))
            self.is_complete = True
        except (AttributeError, ValueError) as error:
            self.refuse(str(error))
        modules = (
            each for name, root in self.roots.items() for each in root.named_modules(prefix=name)
        )
        for path, module in modules:
            is_known = is_stock(module) or (path in self.linears and is_lora(module))
            if not is_known or "forward" in vars(module):
                self.problem = f"its {path or 'forward'} has been replaced or wrapped"
                break
        return self

    def refuse(self, reason: str) -> None:
        self.problem = self.problem or reason

    def outer(self, name: str) -> Any:
        """A module of the decoder whose work this layer's ops do."""
        module = getattr(self.decoder, name)
        self.roots[name], self.common.is_indivisible = module.target, True
        if self.common.watch is not None:
            self.common.watch.add_child(self.common.decoder, name)
        return module

    def side(self, name: str, width: int) -> Slice:
        """Columns that all layers share. The family's `side_inputs` or an earlier op fills them."""
        common, common.is_indivisible = self.common, True
        return common.side.setdefault(name, Slice(SIDE_BUFFER, common.side_width, width))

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

    def pending(self, width: int, op: Callable[[Slice, bool], ops.Op]) -> Pending:
        return Pending(width, lambda destination, adds: self.ops.append(op(destination, adds)))

    def sum(self, first: Pending, *others: Pending) -> Pending:
        """Each is added in turn, so only the first may still have to read the residual."""

        def write(destination: Slice, accumulate: bool) -> None:
            first.write(destination, accumulate)
            for each in others:
                each.write(destination, True)

        return Pending(first.width, write)

    def scaled(self, value: Pending, scale: float) -> Pending:
        return value if scale == 1 else self.combine(value, scale=scale)

    def residual(self, update: Pending, scale: float = 1.0) -> None:
        self.scaled(update, scale).write(self.hidden, True)
        self._free_buffer = _FIRST_FREE_BUFFER

    def combine(self, value: Rows | None, gate: Slice | None = None, **settings: Any) -> Pending:
        """Takes the settings of a Combine. The result has as many heads as either, each as wide."""
        source = None if value is None else self.rows(value)
        given = [each for each in (source, gate) if each is not None]
        count, size = max(each.count for each in given), max(each.size for each in given)
        return self.pending(
            count * size,
            lambda to, adds: ops.Combine(source, gate, to.heads(size), adds, **settings),
        )

    def modify(self, heads: Slice, gate: Slice | None = None, **settings: Any) -> None:
        """As `combine`, in place."""
        self.ops.append(ops.Combine(heads, gate, heads, **settings))

    def packed(self, name: str, weight: PackedWeight) -> PackedWeight:
        self._lies_on(weight.data.device)
        if not (backend := backend_of(weight)).runs_ops:
            self.refuse(f"it is on {self.device}, where its {name} has the {backend.name} back end")
        self._backends.add(backend.name)
        return weight

    def linear(self, module: Any, may_be_float: bool = False) -> Linear:
        name, linear, lora = module.path, module.target, None
        self.linears[name] = linear
        if is_lora(linear):
            try:
                lora = lora_factors(linear)
            except ValueError as error:
                self.refuse(str(error))
            linear = linear.base_layer
        weight = None
        if isinstance(linear, LowBitLinear):
            weight = None if self.problem else self.packed(name, linear.parsed())
        elif not may_be_float:
            self.refuse(f"its {name} is not low-bit")
        return Linear(name, module.out_features, module.in_features, weight, linear.bias, lora)

    def activation(self, function: Any) -> Activation:
        try:
            return native_activation(function.target if isinstance(function, Watched) else function)
        except ValueError as error:
            self.refuse(str(error))
            return Activation.SILU

    def norm_of(self, module: Any, weight_offset: float | None = None) -> Norm:
        """By default it has the family's offset, unless it is a gated norm or one of torch's."""
        cls = stock_class(module.target)
        kind = NormKind.LAYER if "LayerNorm" in cls.__name__ else NormKind.RMS
        if kind == NormKind.RMS and not re.search("RMSNorm|^Llama4TextL2Norm", cls.__name__):
            self.refuse(f"its {module.path} is no RMS norm or layer norm")
        if weight_offset is None:
            is_plain = cls.__name__.endswith("Gated") or cls.__module__.startswith("torch.")
            weight_offset = 0.0 if is_plain else self.family.norm_weight_offset
        epsilon = module.first("variance_epsilon", "eps")
        if epsilon is None:  # torch's defaults
            epsilon = 1e-5 if kind == NormKind.LAYER else torch.finfo(torch.float32).eps
        return Norm(module.first("weight"), epsilon, weight_offset, module.first("bias"), kind)

    def norm(self, value: Rows, module: Any, weight_offset: float | None = None) -> Pending:
        """Of each head by itself, if `value` has heads or the module has groups."""
        if type(module.target) is nn.Identity:
            return value if isinstance(value, Pending) else self.combine(value)
        source, norm = self.rows(value), self.norm_of(module, weight_offset)
        source = source.heads(size) if (size := module.first("group_size")) else source
        result = self.pending(
            source.width, lambda to, adds: ops.Normalize(source, norm, to.heads(source.size), adds)
        )
        result.norm_of = (source, norm) if source.count == 1 else None
        return result

    def source_of(self, value: Rows) -> tuple[Slice, Norm | None]:
        """For an op that normalizes its own input."""
        if isinstance(value, Pending) and value.norm_of:
            return value.norm_of
        return self.rows(value), None

    def project(self, value: Rows, *modules: Any) -> Pending:
        """The outputs of the modules, side by side."""
        (source, norm), weights = self.source_of(value), tuple(map(self.linear, modules))
        width = sum(each.rows for each in weights)
        return self.pending(width, lambda to, adds: ops.Project(source, norm, weights, to, adds))

    def add_bits(self, count: int, *modules: Any) -> None:
        self.extra_bits |= dict.fromkeys((module.target for module in modules), count)

    def float_project(self, source: Slice, module: Any, destination: Slice) -> None:
        """For a small weight in float, into which any adapter is merged."""
        linear = self.linear(module, may_be_float=True) if is_lora(module.target) else None
        weight = module.weight if linear is None else module.base_layer.weight
        if linear is not None and linear.lora:
            weight = weight.detach() + linear.lora[1] @ linear.lora[0]
        bias = module.first("bias") if linear is None else linear.bias
        self.ops.append(ops.FloatProject(source, weight, bias, destination))

    def project_with_gates(self, value: Rows, modules: list[Any], gates: list[Any]) -> Slice:
        """As `project`. The gates come last; they are small, and may have been left in float."""

        def is_float(module: Any) -> bool:
            return module in gates and not is_packed(module) and self.problem is None

        self.add_bits(3, *gates)
        if not any(map(is_float, gates)):
            return self.rows(self.project(value, *modules, *gates))
        source, offset = self.rows(value), 0
        output = self.new_rows(sum(each.out_features for each in modules + gates))
        for in_float, run in groupby(modules + gates, is_float):
            for together in [[each] for each in run] if in_float else [list(run)]:
                part = Slice(output.buffer, offset, sum(each.out_features for each in together))
                offset += part.size
                if in_float:
                    self.float_project(source, together[0], part)
                else:
                    self.project(source, *together).write(part, False)
        return output
