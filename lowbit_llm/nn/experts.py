"""transformers' common form of experts, over packed weights."""

from typing import Any

import torch
from torch import nn

from ..devices.probe import NATIVE, backend_of
from ..kernels import structs
from ..kernels.experts import check_experts, run_experts
from .activations import native_activation
from .extend import extend
from .sources import interleave_halves
from .stack_view import ViewedStacks
from .stacks import DOWN, PackedStacks, has_common_form


def native_gating(module: Any) -> tuple[structs.Activation, bool]:
    """The activation of experts, and if it multiplies an up projection. Or else ValueError."""
    fields = vars(module)
    if not has_common_form(module):
        return native_activation(module.act_fn), True
    gate = type(module)._apply_gate.__qualname__
    if fields.get("has_post_expert_norm"):
        raise ValueError("its experts end in a norm")
    if gate.startswith("GptOssExperts.") and (fields["alpha"], fields["limit"]) == (1.702, 7):
        return structs.Activation.CLAMPED_SWISH, True
    if not module.has_gate or (gate == "_default_apply_gate" and fields["is_concatenated"]):
        return native_activation(module.act_fn), module.has_gate
    raise ValueError("its experts' gating has no native version")


class LowBitExperts(PackedStacks):
    has_gate: bool

    def describe(self, per_token: int) -> tuple[structs.Experts, Any]:
        """For the native kernel, with what it points to. ValueError says why there is none."""
        parsed, gating, matrices = self._parsed(), native_gating(self), []
        for name, weight in parsed.weights.items():
            if backend_of(weight) is not NATIVE:
                raise ValueError(f"its experts run on the {backend_of(weight).name} back end")
            matrices.append(weight.to_struct())
            matrices[-1].bias = None if (bias := parsed.biases[name]) is None else bias.data_ptr()
        count, hidden_size, _ = self._lowbit_shapes[DOWN]
        experts = structs.Experts(*matrices, count, per_token, hidden_size, *gating)
        check_experts(experts)
        return experts, parsed

    def _finish(self, name: str, expert: Any, output: torch.Tensor) -> torch.Tensor:
        """As the stock module lays it out. `expert` may give one for each row."""
        output = interleave_halves(output, 1) if self._lowbit_layouts[name].interleaved else output
        bias = self._parameters.get(f"{name}_bias")
        output = output if bias is None else output + bias[expert]
        if name == DOWN and vars(self).get("has_post_expert_norm"):
            experts = torch.as_tensor(expert, device=output.device).expand(len(output))
            output = self._apply_post_expert_norm(output, experts)  # type: ignore[operator]
        return output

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
        learns = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if learns or self.is_adapted:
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
    extend(module, LowBitExperts if has_common_form(module) else ViewedStacks)
    module.hold(name, packed, shape)
