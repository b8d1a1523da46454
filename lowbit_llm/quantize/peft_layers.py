"""Fits PEFT's wrappers to the packed modules that they wrap, one instance at a time.

PEFT expects every weight to be a float parameter. Its plain LoRA layers need no help.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..formats import Format
from ..kernels.experts import padded_rows
from ..nn.extend import extend, stock_class
from ..nn.layers import LowBitEmbedding
from ..nn.packed_module import PackedModule, WeightView, is_low_bit
from ..nn.stack_view import StackView
from ..nn.stacks import PackedStacks
from .dequantize import dequantize


class _TrainsFloatCopies(nn.Module):
    """For `modules_to_save`. The original stays packed."""

    def update(self: Any, adapter_name: str, tied_module: Any = None, **options: Any) -> None:
        if adapter_name not in self.modules_to_save and not tied_module:
            self.modules_to_save[adapter_name] = dequantize(self.original_module)
        super().update(adapter_name, tied_module, **options)  # type: ignore[misc]


class AdaptsPackedExperts(nn.Module):
    """For LoRA on a stack of experts, to which PEFT would add the whole change in float."""

    def get_param(self: Any) -> torch.Tensor:
        stacks, name = self.get_base_layer(), self.parameter_name
        return StackView.of(stacks, name, None, stacks._lowbit_layouts[name].transposed)

    def _factors(self: Any, adapter: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Down [experts, rank, inputs] and up [experts, outputs, rank], with gate above up."""
        layout = self.get_base_layer()._lowbit_layouts[self.parameter_name]
        left, right, scaling = self.get_delta_factors(adapter)
        up, down = (right.mT, left.mT) if layout.transposed else (left, right)
        return down, scaling * (
            torch.cat((up[:, ::2], up[:, 1::2]), 1) if layout.interleaved else up
        )

    @contextmanager
    def _activate_lora(self: Any, adapters: list[str]) -> Iterator[None]:
        factors = [self._factors(name) for name in adapters if name in self.lora_A]
        with self.get_base_layer().adapted(self.parameter_name, factors):
            yield

    def _all_rows(self: Any) -> WeightView:
        stacks, name = self.get_base_layer(), self.parameter_name
        weight = stacks.packed_weights()[name]
        return WeightView((weight.rows, weight.columns), stacks._parameters[name], False)

    def round_into(self, format: Format) -> None:
        self._all_rows().round_into(format)

    @torch.no_grad()
    def _add(self, adapter: str, sign: int) -> None:
        (down, up), rows = self._factors(adapter), self._all_rows()
        padded = F.pad(up, (0, 0, 0, padded_rows(up.shape[1]) - up.shape[1]))
        rows += (sign * padded @ down).flatten(0, 1)[: len(rows)]

    def merge(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """It is always safe: weights that are not finite are refused."""
        for name in self.active_adapters if adapter_names is None else adapter_names:
            if name in self.lora_A and name not in self.merged_adapters:
                self._add(name, 1)
                self.merged_adapters.append(name)

    def unmerge(self: Any) -> None:
        while self.merged_adapters:
            self._add(self.merged_adapters.pop(), -1)


def adapt_wrapper(owner: nn.Module, name: str, inner: nn.Module | None) -> None:
    """torch calls it whenever any module gets a submodule."""
    if name not in ("base_layer", "original_module") or inner is None:
        return
    kind = stock_class(owner)
    if not kind.__module__.startswith("peft."):
        return
    if kind.__name__ == "ModulesToSaveWrapper" and is_low_bit(inner):
        extend(owner, _TrainsFloatCopies)
    elif kind.__name__ == "ParamWrapper":
        if isinstance(inner, AdaptsPackedExperts | PackedStacks):
            extend(owner, AdaptsPackedExperts)
    elif isinstance(inner, PackedModule) and (
        kind.__name__ == "TrainableTokensLayer"
        or isinstance(inner, LowBitEmbedding)
        or inner.is_head
    ):
        # PEFT saves these weights with the adapter, and rounding would blur new tokens.
        inner.unpack()
