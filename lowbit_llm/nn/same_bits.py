"""Float modules around the fused layers. torch's own give a row other bits in another batch."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..kernels import matrix as kernels
from ..kernels.pages import CPU


def needs_torch(
    inputs: torch.Tensor, weights: Iterable[torch.Tensor], device: torch.device = CPU
) -> bool:
    if torch.compiler.is_compiling():
        return True
    return any(
        (each.requires_grad and torch.is_grad_enabled())
        or each.device != device
        or (each.is_floating_point() and each.dtype != torch.float32)
        for each in (inputs, *weights)
    )


class SameBitsLinear(nn.Module):
    """For an nn.Linear that stays in float."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    def forward(self, input: torch.Tensor) -> Any:
        if needs_torch(input, [self.weight]):
            return super().forward(input)
        output = kernels.float_linear(self.weight.contiguous(), input)
        return output if self.bias is None else output + self.bias
