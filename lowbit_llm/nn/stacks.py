"""Weights that hold one matrix for each expert, and the base of modules that have them packed.

A packed stack has all experts' rows, each expert's starting a panel, with gate above up.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import nn

from ..devices import operations
from ..formats import PackedWeight
from ..kernels.experts import padded_rows
from .extend import Transient
from .packed_module import HoldsPacked
from .sources import ComputedSource, ExpertsSource, Source, to_stock_layout

DOWN = "down_proj"
# A LoRA adapter's down [experts, rank, inputs] and up [experts, outputs, rank].
Factors = tuple[torch.Tensor, torch.Tensor]
_factors = ContextVar[Mapping[tuple[nn.Module, str], list[Factors]]](
    "factors", default=MappingProxyType({})
)


@dataclass(frozen=True)
class Layout:
    """How the stock module holds a stack. The plain layout is [experts, outputs, inputs]."""

    transposed: bool = False
    interleaved: bool = False  # the rows of gate and up alternate
    takes_input: bool = True  # it multiplies the first argument of the module's forward
    count_field: str | None = None  # the number of experts, if they lie one below the other in 2-D


_DBRX = partial(Layout, takes_input=False, count_field="moe_num_experts")
# By class name: the modules that lack transformers' common form, and so keep their own forward.
_OWN_FORMS = {
    "DbrxExpertGLU": {"w1": _DBRX(), "v1": _DBRX(), "w2": _DBRX(transposed=True)},
    "InklingSharedExperts": {
        "gate_proj": Layout(),
        "up_proj": Layout(),
        DOWN: Layout(takes_input=False),
    },
    "JetMoeParallelExperts": {"weight": Layout()},
    "Llama4TextExperts": {
        "gate_up_proj": Layout(transposed=True),
        DOWN: Layout(transposed=True, takes_input=False),
    },
}


def has_common_form(module: nn.Module) -> bool:
    """Whether the module has the fields that transformers' `use_experts_implementation` sets."""
    return "is_concatenated" in vars(module)


def stack_layouts(module: nn.Module) -> dict[str, Layout]:
    """By the names of the module's stacks, in the order of their use."""
    if has_common_form(module):
        fields = vars(module)
        interleaved = fields["has_gate"] and not fields["is_concatenated"]
        first = "gate_up_proj" if fields["has_gate"] else "up_proj"
        layouts = {
            first: Layout(fields["is_transposed"], interleaved),
            DOWN: Layout(fields["is_transposed"], takes_input=False),
        }
    elif (layouts := _OWN_FORMS.get(type(module).__name__, {})) == {}:
        return {}
    known = {*layouts, *(f"{name}_bias" for name in layouts)}
    return layouts if {*layouts} <= module._parameters.keys() <= known else {}


def stack_names(module: nn.Module) -> tuple[str, ...]:
    return tuple(stack_layouts(module))


def is_float_stack(module: Any, name: str) -> bool:
    layout, stack = stack_layouts(module)[name], module._parameters[name]
    return stack.is_floating_point() and stack.dim() == (2 if layout.count_field else 3)  # type: ignore[no-any-return]


def stack_shape(module: Any, name: str) -> tuple[int, int, int]:
    """Experts, outputs and inputs."""
    if name in vars(module).get("_lowbit_shapes", ()):
        return module._lowbit_shapes[name]  # type: ignore[no-any-return]
    layout, shape = stack_layouts(module)[name], module._parameters[name].shape
    if layout.count_field:
        count = getattr(module, layout.count_field)
        shape = count, shape[0] // count, shape[1]
    count, rows, columns = shape
    return (count, columns, rows) if layout.transposed else (count, rows, columns)


def _pieces_of(matrix: torch.Tensor, layout: Layout) -> list[torch.Tensor]:
    matrix = matrix.T if layout.transposed else matrix
    return [matrix[::2], matrix[1::2]] if layout.interleaved else [matrix]


def _rearranged(stack: ExpertsSource, expert: int, layout: Layout) -> torch.Tensor:
    """An expert's matrix [outputs, inputs], from a source that was read without its layout."""
    pieces, *read_as = stack.details

    def values() -> torch.Tensor:
        matrix = to_stock_layout(torch.cat(pieces[expert]).float()[None], *read_as)[0]
        return torch.cat(_pieces_of(matrix, layout))

    if not any(isinstance(piece, Source) for piece in pieces[expert]):
        return values()
    shape = tuple(stack.shape[1:])[:: -1 if layout.transposed else 1]
    return ComputedSource.of(shape, values, "transposed blocks", "sym_int8")


def float_pieces(module: Any, name: str) -> list[list[torch.Tensor]]:
    """For each expert, views [outputs, inputs] of its weights, to be laid one below the other."""
    stack, layout = module._parameters[name].detach(), stack_layouts(module)[name]
    if isinstance(stack, ExpertsSource):
        if stack.details[1:] == (layout.transposed, layout.interleaved):
            return [list(each) for each in stack.details[0]]
        return [[_rearranged(stack, expert, layout)] for expert in range(len(stack))]
    if layout.count_field:
        stack = stack.unflatten(0, (getattr(module, layout.count_field), -1))
    return [_pieces_of(matrix, layout) for matrix in stack]


@dataclass(frozen=True)
class _Parsed:
    identity: list[tuple[int, int]]
    weights: dict[str, PackedWeight]
    biases: dict[str, torch.Tensor | None]  # [experts, outputs], with gate before up


class PackedStacks(HoldsPacked):
    _lowbit_shapes: dict[str, tuple[int, int, int]]
    _lowbit_layouts: dict[str, Layout]
    _lowbit_parsed: Transient

    def hold(self, name: str, packed: nn.Parameter, shape: tuple[int, int, int]) -> None:
        """`shape` is the float stack's. Raises ValueError if `packed` does not fit it."""
        layouts = self._lowbit_layouts = stack_layouts(self)
        shapes = vars(self).get("_lowbit_shapes", {}) | {name: shape}
        self._lowbit_shapes = {each: shapes[each] for each in layouts if each in shapes}
        self._parameters[name], self._lowbit_parsed = packed, Transient()
        self.packed_weights()

    def _parsed(self) -> _Parsed:
        tensors = {name: t for name, t in self._parameters.items() if t is not None}
        identity = [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors.values()]
        known: _Parsed | None = self._lowbit_parsed.value
        if known is None or known.identity != identity:
            known = _Parsed(identity, {}, {})
            for name, (count, rows, columns) in self._lowbit_shapes.items():
                weight = known.weights[name] = PackedWeight.of(tensors[name])
                all_rows = count * padded_rows(rows) if count > 1 else rows
                if (weight.rows, weight.columns) != (all_rows, columns):
                    raise ValueError(
                        f"it does not hold {count} experts of {rows} x {columns} weights"
                    )
                bias: torch.Tensor | None = tensors.get(f"{name}_bias")
                if bias is not None and bias.shape != (count, rows):
                    raise ValueError(f"its bias is not {count} x {rows}")
                if bias is not None and self._lowbit_layouts[name].interleaved:
                    bias = torch.cat((bias[:, ::2], bias[:, 1::2]), dim=1)
                known.biases[name] = None if bias is None else bias.detach().float().contiguous()
            self._lowbit_parsed.value = known
        return known

    def packed_weights(self) -> dict[str, PackedWeight]:
        return self._parsed().weights

    def native_bias(self, name: str) -> torch.Tensor | None:
        return self._parsed().biases[name]

    def unpacked(self, name: str) -> torch.Tensor:
        experts, layout = range(self._lowbit_shapes[name][0]), self._lowbit_layouts[name]
        stack = torch.stack([self.expert_values(name, expert) for expert in experts])
        stack = to_stock_layout(stack, layout.transposed, layout.interleaved)
        return stack.flatten(0, 1) if layout.count_field else stack

    def expert_weight(self, name: str, expert: int) -> PackedWeight:
        weight, (count, rows, _) = self._parsed().weights[name], self._lowbit_shapes[name]
        if not 0 <= expert < count:
            raise ValueError(f"The router chose expert {expert} of {count}.")
        if expert not in weight.derived:
            weight.derived[expert] = weight.part(expert * padded_rows(rows), rows)
        return weight.derived[expert]  # type: ignore[no-any-return]

    def expert_values(self, name: str, expert: int) -> torch.Tensor:
        return operations.decode(self.expert_weight(name, expert))

    def multiply(self, name: str, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        output = operations.linear(self.expert_weight(name, expert), inputs)
        for down, up in _factors.get().get((self, name), ()):
            output = output + inputs @ down[expert].T @ up[expert].T
        return output

    @property
    def is_adapted(self) -> bool:
        return any(module is self and factors for (module, _), factors in _factors.get().items())

    @contextmanager
    def adapted(self, name: str, factors: list[Factors]) -> Iterator[None]:
        """Meanwhile `multiply` adds these adapters to that stack, in this thread."""
        before = _factors.set({**_factors.get(), (self, name): factors})
        try:
            yield
        finally:
            _factors.reset(before)
