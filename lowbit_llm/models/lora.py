"""Reads PEFT's LoRA layers, without importing PEFT."""

import ctypes
from typing import Any

import torch
from torch import nn

_SAMPLED_BYTES = 64


def is_lora(module: nn.Module) -> bool:
    kind = type(module)
    return (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear")


def _active(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.lora_A]


def lora_factors(layer: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Down and up of all active adapters together. ValueError says why only PEFT can run them."""
    if layer.merged and layer.disable_adapters:
        raise ValueError("its adapter is still to be unmerged")
    names = [] if layer.merged or layer.disable_adapters else _active(layer)
    for name in names:
        if name in layer.lora_variant or layer.lora_B[name].bias is not None:
            raise ValueError("its adapter is not a plain LoRA")
        dropout = layer.lora_dropout[name]
        if dropout.training and getattr(dropout, "p", 0):
            raise ValueError("its adapter's dropout is active in training mode")
    if not names:
        return None
    downs = [layer.lora_A[name].weight.detach().float() for name in names]
    ups = [layer.lora_B[name].weight.detach().float() * layer.scaling[name] for name in names]
    return torch.cat(downs), torch.cat(ups, 1)


class AdapterWatch:
    """Fused layers hold copies of the adapters. This notices when those are out of date."""

    def __init__(self, root: nn.Module) -> None:
        self._layers: list[Any] = [module for module in root.modules() if is_lora(module)]
        self._dropouts = [each for layer in self._layers for each in layer.lora_dropout.values()]
        self._tensors = [
            linear.weight
            for layer in self._layers
            for linear in (*layer.lora_A.values(), *layer.lora_B.values())
        ]
        self._state = self._read()

    def _read(self) -> list[Any]:
        state: list[Any] = [dropout.training for dropout in self._dropouts]
        for layer in self._layers:
            state += (*layer.active_adapters, layer._disable_adapters, len(layer.merged_adapters))
            state += layer.scaling.values()
        for tensor in self._tensors:
            # A write through `.data` counts no version, so the first values are compared too.
            # On another device, that would make the host wait.
            size = min(_SAMPLED_BYTES, tensor.nbytes) * (tensor.is_cpu and tensor.is_contiguous())
            start = ctypes.string_at(tensor.data_ptr(), size) if size else b""
            state += start, 0 if tensor.is_inference() else tensor._version
        return state

    def is_unchanged(self) -> bool:
        return self._read() == self._state
