"""transformers' stacked experts, over packed weights.

A packed weight has all experts' rows, each expert's starting a panel, with gate above up.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..devices import operations
from ..devices.probe import NATIVE, backend_of
from ..formats import PackedWeight
from ..kernels import structs
from ..kernels.experts import check_experts, padded_rows, run_experts
from .activations import native_activation
from .extend import Transient, extend
from .packed_module import HoldsPacked
from .sources import ExpertsSource, interleave_halves, to_stock_layout

DOWN = "down_proj"


def stack_names(module: nn.Module) -> tuple[str, ...]:
    """The two stacked weights, if the module has transformers' common form of experts."""
    fields = vars(module)
    if "is_concatenated" not in fields or fields.get("has_post_expert_norm"):
        return ()
    names = ("gate_up_proj" if fields["has_gate"] else "up_proj", DOWN)
    known = {*names, *(f"{name}_bias" for name in names)}
    return names if {*names} <= module._parameters.keys() <= known else ()


def _is_interleaved(module: Any, name: str) -> bool:
    return name != DOWN and module.has_gate and not module.is_concatenated


def stack_shape(module: Any, name: str) -> tuple[int, int, int]:
    """Experts, outputs and inputs."""
    if name in getattr(module, "_lowbit_shapes", ()):
        return module._lowbit_shapes[name]  # type: ignore[no-any-return]
    count, rows, columns = module._parameters[name].shape
    return (count, columns, rows) if module.is_transposed else (count, rows, columns)


def float_pieces(module: Any, name: str) -> list[list[torch.Tensor]]:
    """For each expert, views [outputs, inputs] of its weights, to be laid one below the other."""
    stack = module._parameters[name].detach()
    if isinstance(stack, ExpertsSource) and stack.details[1:] == (
        module.is_transposed,
        _is_interleaved(module, name),
    ):
        return [list(each) for each in stack.details[0]]
    stack = stack.mT if module.is_transposed else stack
    return [[each[::2], each[1::2]] if _is_interleaved(module, name) else [each] for each in stack]


@dataclass(frozen=True)
class _Parsed:
    identity: list[tuple[int, int]]
    weights: dict[str, PackedWeight]
    biases: dict[str, torch.Tensor | None]  # [experts, outputs], with gate before up


class LowBitExperts(HoldsPacked):
    has_gate: bool
    is_transposed: bool
    _lowbit_shapes: dict[str, tuple[int, int, int]]
    _lowbit_parsed: Transient

    def _parsed(self) -> _Parsed:
        tensors = [tensor for tensor in self._parameters.values() if tensor is not None]
        identity = [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors]
        known: _Parsed | None = self._lowbit_parsed.value
        if known is None or known.identity != identity:
            known = _Parsed(identity, {}, {})
            for name, (count, rows, columns) in self._lowbit_shapes.items():
                weight = known.weights[name] = PackedWeight.of(self.get_parameter(name))
                if (weight.rows, weight.columns) != (
                    count * padded_rows(rows) if count > 1 else rows,
                    columns,
                ):
                    raise ValueError(
                        f"it does not hold {count} experts of {rows} x {columns} weights"
                    )
                bias = self._parameters.get(f"{name}_bias")
                if bias is not None and bias.shape != (count, rows):
                    raise ValueError(f"its bias is not {count} x {rows}")
                if bias is not None and _is_interleaved(self, name):
                    bias = torch.cat((bias[:, ::2], bias[:, 1::2]), dim=1)  # type: ignore[assignment]
                known.biases[name] = None if bias is None else bias.detach().float().contiguous()
            self._lowbit_parsed.value = known
        return known

    def packed_weights(self) -> dict[str, PackedWeight]:
        return self._parsed().weights

    def unpacked(self, name: str) -> torch.Tensor:
        experts = range(self._lowbit_shapes[name][0])
        stack = torch.stack([self.expert_values(name, expert) for expert in experts])
        return to_stock_layout(stack, self.is_transposed, _is_interleaved(self, name))

    def expert_weight(self, name: str, expert: int) -> PackedWeight:
        weight, (count, rows, _) = self._parsed().weights[name], self._lowbit_shapes[name]
        if not 0 <= expert < count:
            raise ValueError(f"The router chose expert {expert} of {count}.")
        if expert not in weight.derived:
            weight.derived[expert] = weight.part(expert * padded_rows(rows), rows)
        return weight.derived[expert]  # type: ignore[no-any-return]

    def expert_values(self, name: str, expert: int) -> torch.Tensor:
        return operations.decode(self.expert_weight(name, expert))

    def describe(self, per_token: int) -> tuple[structs.Experts, Any]:
        """For the native kernel, with what it points to. ValueError says why there is none."""
        parsed, gate = self._parsed(), type(self)._apply_gate.__qualname__  # type: ignore[attr-defined]
        fields = vars(self)
        if gate.startswith("GptOssExperts.") and (fields["alpha"], fields["limit"]) == (1.702, 7):
            activation = structs.Activation.CLAMPED_SWISH
        elif gate == "_default_apply_gate" and self.has_gate and fields["is_concatenated"]:
            activation = native_activation(self.act_fn)
        else:
            raise ValueError("its experts' gating has no native version")
        matrices = []
        for name, weight in parsed.weights.items():
            if backend_of(weight) is not NATIVE:
                raise ValueError(f"its experts run on the {backend_of(weight).name} back end")
            matrices.append(weight.to_struct())
            matrices[-1].bias = None if (bias := parsed.biases[name]) is None else bias.data_ptr()
        count, hidden_size, _ = self._lowbit_shapes[DOWN]
        experts = structs.Experts(*matrices, count, per_token, hidden_size, activation)
        check_experts(experts)
        return experts, parsed

    def multiply(self, name: str, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        return operations.linear(self.expert_weight(name, expert), inputs)

    def _finish(self, name: str, expert: Any, output: torch.Tensor) -> torch.Tensor:
        """As the stock module lays it out. `expert` may give one for each row."""
        output = interleave_halves(output, 1) if _is_interleaved(self, name) else output
        bias = self._parameters.get(f"{name}_bias")
        return output if bias is None else output + bias[expert]

    def _gate(self, wide: torch.Tensor) -> torch.Tensor:
        return self._apply_gate(wide) if self.has_gate else self.act_fn(wide)  # type: ignore[operator, no-any-return]

    def project(self, name: str, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        return self._finish(name, expert, self.multiply(name, expert, inputs))

    def activated(self, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        """The input of an expert's down projection."""
        return self._gate(self.project(next(iter(self._lowbit_shapes)), expert, inputs))

    def all_at_once(
        self, inputs: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor
    ) -> torch.Tensor | None:
        """Without reading the choices, which would stall a GPU, if the back end can."""
        count = self._lowbit_shapes[DOWN][0]
        experts = chosen.flatten().clamp(max=count - 1)
        values = inputs[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1)
        for name, weight in self._parsed().weights.items():
            values = self._gate(values) if name == DOWN else values
            rows = self._lowbit_shapes[name][1]
            if (output := backend_of(weight).chosen_linear(weight, rows, values, experts)) is None:
                return None
            values = self._finish(name, experts, output)
        return (values.view(*chosen.shape, -1) * (shares * (chosen < count))[..., None]).sum(1)

    def one_by_one(
        self, inputs: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor
    ) -> torch.Tensor:
        """For gradients, and for any gating. It is also the native kernel's plain twin."""
        output = torch.zeros_like(inputs)
        for expert in chosen.unique().tolist():
            if expert != self._lowbit_shapes[DOWN][0]:  # transformers' mark for no expert
                tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
                own = self.project(DOWN, expert, self.activated(expert, inputs[tokens]))
                output = output.index_add(0, tokens, own * shares[tokens, ranks, None])
        return output

    @torch.compiler.disable
    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        chosen, shares = sorted((*args, *kwargs.values()), key=torch.is_floating_point)
        inputs = hidden_states.reshape(-1, hidden_states.shape[-1]).float()
        chosen, shares = chosen.reshape(len(inputs), -1), shares.reshape(len(inputs), -1)
        tensors = inputs, shares, *self.parameters()
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return self.one_by_one(inputs, chosen, shares).view_as(hidden_states)
        try:
            experts, _kept_alive = self.describe(chosen.shape[1])
            return run_experts(experts, inputs, chosen, shares).view_as(hidden_states)
        except ValueError:  # the same result by another way, or a clearer error from it
            output = self.all_at_once(inputs, chosen, shares)
        output = self.one_by_one(inputs, chosen, shares) if output is None else output
        return output.view_as(hidden_states)


def install_packed_stack(
    module: Any, name: str, packed: nn.Parameter, shape: tuple[int, int, int]
) -> None:
    """`shape` is the float stack's. Raises ValueError if `packed` does not fit it."""
    extend(module, LowBitExperts)
    shapes = getattr(module, "_lowbit_shapes", {}) | {name: shape}
    module._lowbit_shapes = {each: shapes[each] for each in stack_names(module) if each in shapes}
    module._parameters[name], module._lowbit_parsed = packed, Transient()
    module.packed_weights()
