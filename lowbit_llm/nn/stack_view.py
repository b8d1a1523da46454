"""Packed experts under a module's own forward, which indexes and multiplies them as if in float."""

from typing import Any

import torch
import torch.nn.functional as F

from .lazy import LazyTensor
from .packed_module import WeightView, finish_linear
from .stacks import PackedStacks

_MATMULS = (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__, torch.bmm, torch.Tensor.bmm)


class StackView(LazyTensor):
    """A stack, or one expert of it. What is not a multiply gets the decoded values.

    Details: the packed Parameter, its module and name, the expert or None, and whether each matrix
    shows as [inputs, outputs].
    """

    write_error = WeightView.write_error
    _is_hf_initialized = True

    @classmethod
    def of(cls, module: PackedStacks, name: str, expert: int | None, turned: bool) -> "StackView":
        count, *sides = module._lowbit_shapes[name]
        shape = (*([count] if expert is None else []), *sides[:: -1 if turned else 1])
        return cls(shape, module._parameters[name], module, name, expert, turned)

    @property
    def _is_stack(self) -> bool:
        return self.details[3] is None and self.dim() == 3

    def materialize(self) -> torch.Tensor:
        _, module, name, expert, turned = self.details
        experts = range(module._lowbit_shapes[name][0]) if expert is None else [expert]
        values = torch.stack([module.expert_values(name, each) for each in experts])
        return (values.mT if turned else values).reshape(self.shape).contiguous()

    def __getitem__(self, index: Any) -> torch.Tensor:
        is_number = type(index) is int or (
            isinstance(index, torch.Tensor) and index.dim() == 0 and index.dtype == torch.long
        )
        if not (is_number and self._is_stack):
            return super().__getitem__(index)
        _, module, name, _, turned = self.details
        return self.of(module, name, range(len(self))[int(index)], turned)

    def view(self, *shape: Any) -> torch.Tensor:  # type: ignore[override]
        whole = self.of(*self.details[1:])
        is_whole = torch.empty(self.shape, device="meta").view(*shape).shape == whole.shape
        return whole if is_whole else super().view(*shape)

    def transpose(self, dim0: Any, dim1: Any) -> torch.Tensor:
        _, module, name, expert, turned = self.details
        swaps_sides = {dim0 % self.dim(), dim1 % self.dim()} == {self.dim() - 2, self.dim() - 1}
        if swaps_sides and (self._is_stack or expert is not None):
            return self.of(module, name, expert, not turned)
        return super().transpose(dim0, dim1)

    @property
    def T(self) -> torch.Tensor:  # type: ignore[override]
        return self.transpose(0, -1)

    def _multiply(self, inputs: torch.Tensor) -> torch.Tensor:
        """For a whole stack, `inputs` is [experts, tokens, inputs]."""
        _, module, name, expert, _ = self.details
        if expert is not None:
            return module.multiply(name, expert, inputs)  # type: ignore[no-any-return]
        if inputs.requires_grad and torch.is_grad_enabled():
            return torch.stack([module.multiply(name, *each) for each in enumerate(inputs)])
        # Llama 4 gives every expert every token, as zeros where it has not chosen that expert.
        output = inputs.new_zeros(*inputs.shape[:2], self.shape[2], dtype=torch.float32)
        chosen = inputs.any(-1)
        for expert in chosen.any(-1).nonzero()[:, 0].tolist():
            tokens = chosen[expert]
            output[expert, tokens] = module.multiply(name, expert, inputs[expert, tokens])
        return output

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(args) == 2 and not kwargs and isinstance(args[1], cls):
            inputs, weight = args
            *_, expert, turned = weight.details
            is_batch = weight._is_stack and inputs.dim() == 3 and len(inputs) == len(weight)
            if turned:
                is_ours = func in _MATMULS and (expert is not None or is_batch)
            else:
                is_ours = func is F.linear and expert is not None
            if is_ours and not isinstance(inputs, LazyTensor):
                return finish_linear(inputs, weight._multiply(inputs), None)
        return super().__torch_function__(func, types, args, kwargs)


class ViewedStacks(PackedStacks):
    """`parameters()` and `state_dict()` give the packed bytes, and the attributes give views."""

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_lowbit_shapes", ()):
            return super().__getattr__(name)
        layout = self._lowbit_layouts[name]
        view = StackView.of(self, name, None, layout.transposed)
        if layout.count_field:
            view = StackView((len(view) * view.shape[1], view.shape[2]), *view.details)
        view._is_param = True  # type: ignore[attr-defined]
        return view
