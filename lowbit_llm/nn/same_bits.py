"""Float modules around the fused layers. torch's own give a row other bits in another batch."""

from typing import Any

import torch
from torch import nn

from ..kernels import matrix as kernels


def norm_epsilon(norm: nn.Module) -> float:
    fields = vars(norm)
    return float(fields["variance_epsilon"] if "variance_epsilon" in fields else fields["eps"])


def _needs_torch(inputs: torch.Tensor, weight: torch.Tensor) -> bool:
    if torch.compiler.is_compiling():
        return True
    if torch.is_grad_enabled() and (inputs.requires_grad or weight.requires_grad):
        return True
    return not (inputs.dtype == weight.dtype == torch.float32 and inputs.is_cpu and weight.is_cpu)


class SameBitsNorm(nn.Module):
    """For a transformers RMSNorm."""

    weight: nn.Parameter
    _lowbit_weight_offset: float

    def forward(self, hidden_states: torch.Tensor) -> Any:
        if _needs_torch(hidden_states, self.weight):
            return super().forward(hidden_states)
        return kernels.rms_norm(
            hidden_states, self.weight, norm_epsilon(self), self._lowbit_weight_offset
        )


class SameBitsLinear(nn.Module):
    """For an nn.Linear that stays in float."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    def forward(self, input: torch.Tensor) -> Any:
        if _needs_torch(input, self.weight):
            return super().forward(input)
        output = kernels.float_linear(self.weight.contiguous(), input)
        return output if self.bias is None else output + self.bias
