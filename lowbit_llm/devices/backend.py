"""What a back end does, and the two that need nothing but the CPU kernels."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from ..formats import PackedWeight
from ..kernels import matrix as kernels

_SLAB_ELEMENTS = 1 << 22


def once_per_weight(prepare: Callable[[PackedWeight], Any]) -> Callable[[PackedWeight], Any]:
    """Keeps the result for as long as the weight lives."""

    @wraps(prepare)
    def prepared(weight: PackedWeight) -> Any:
        if prepare not in weight.derived:
            weight.derived[prepare] = prepare(weight)
        return weight.derived[prepare]

    return prepared


class Backend:
    """Tensors are on the weight's device, and results are float32."""

    name: str
    runs_ops = True  # an executor can run whole layers with it

    def linear(self, weight: PackedWeight, inputs: torch.Tensor) -> torch.Tensor:
        """inputs [tokens, columns] to [tokens, rows]."""
        return torch.cat([inputs @ self.values(slab).T for slab in slabs(weight)], 1)

    def rows(self, weight: PackedWeight, ids: torch.Tensor) -> torch.Tensor:
        """ids [count] to [count, columns]."""
        raise NotImplementedError

    def values(self, weight: PackedWeight) -> torch.Tensor:
        """[rows, columns], with any strides."""
        return self.rows(weight, torch.arange(weight.rows, device=weight.data.device))

    def input_gradient(self, weight: PackedWeight, gradient: torch.Tensor) -> torch.Tensor:
        """gradient [tokens, rows] to [tokens, columns]. Only a slab is ever in float."""
        total, start = gradient.new_zeros(len(gradient), weight.columns), 0
        for slab in slabs(weight):
            total.addmm_(gradient[:, start : start + slab.rows], self.values(slab))
            start += slab.rows
        return total

    def chosen_linear(
        self, weight: PackedWeight, rows: int, inputs: torch.Tensor, chosen: torch.Tensor
    ) -> torch.Tensor | None:
        """Row i of inputs times expert chosen[i], of `rows` rows. None: go expert by expert."""
        return None


def slabs(weight: PackedWeight) -> list[PackedWeight]:
    step = max(1, _SLAB_ELEMENTS // weight.columns // 16) * 16
    return [weight.part(at, min(step, weight.rows - at)) for at in range(0, weight.rows, step)]


class Native(Backend):
    name = "native"

    def linear(self, weight: PackedWeight, inputs: torch.Tensor) -> torch.Tensor:
        return kernels.linear(weight.struct, inputs)

    def rows(self, weight: PackedWeight, ids: torch.Tensor) -> torch.Tensor:
        return kernels.decode_rows(weight.struct, ids)

    def values(self, weight: PackedWeight) -> torch.Tensor:
        return kernels.decode_transposed(weight.struct).T


@once_per_weight
def _on_cpu(weight: PackedWeight) -> PackedWeight:
    whole = weight.whole or weight
    if whole is not weight:
        return _on_cpu(whole).part(weight.first_row, weight.rows)  # type: ignore[no-any-return]
    return PackedWeight.parse(weight.data.cpu())


class ThroughCpu(Backend):
    """The last resort: the CPU computes, on a copy of the weight."""

    name, runs_ops = "cpu", False

    def linear(self, weight: PackedWeight, inputs: torch.Tensor) -> torch.Tensor:
        return kernels.linear(_on_cpu(weight).struct, inputs.cpu()).to(inputs.device)

    def rows(self, weight: PackedWeight, ids: torch.Tensor) -> torch.Tensor:
        return kernels.decode_rows(_on_cpu(weight).struct, ids.cpu()).to(ids.device)
