"""Refuses a model that cannot fit before any of it is read."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

import psutil
import torch
from torch import nn

from ..formats import FORMATS
from ..nn.sources import Source
from .weight import Weight

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_bytes() -> int:
    limits = [Path(name).read_text().strip() for name in _CONTAINER_LIMITS if Path(name).exists()]
    free = psutil.virtual_memory().available + psutil.swap_memory().free
    return int(min([free, *(int(limit) for limit in limits if limit.isdigit())]))


def converted_bytes(model: nn.Module, weights: list[Weight], stored: Iterable[torch.Tensor]) -> int:
    """Weights that are rounded already are taken to need four bits."""
    if any(isinstance(tensor, Source) for tensor in stored):
        weights = [dataclasses.replace(weight, format=FORMATS["int4"]) for weight in weights]
    packed = {id(module._parameters[w.attribute]) for w in weights for module in w.modules}
    floats = sum(4 * tensor.numel() for tensor in model.parameters() if id(tensor) not in packed)
    return floats + sum(weight.packed_bytes(weight.format) for weight in weights)


def require_memory(name: str, needed: int) -> None:
    available = available_bytes()
    if needed > available:
        raise MemoryError(
            f"{name} needs {needed / 1e9:.1f} GB of memory in low bits, and {available / 1e9:.1f} "
            "GB is available. Close other programs, or choose a smaller model or format."
        )
