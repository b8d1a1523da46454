"""Decides, before any of a model is read, whether it fits in memory, is paged, or is refused."""

import os
import shutil
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path

import psutil
import torch
from huggingface_hub.constants import HF_HOME
from torch import nn

from ..checkpoints.spill import Spill
from ..formats import FORMATS
from ..kernels.cgroups import memory_left
from ..nn.sources import Source
from ..nn.stacks import stack_names
from .weight import Weight

# The rest is for the KV cache and for working memory.
_SHARE_FOR_WEIGHTS = 0.9


def available_bytes() -> int:
    return int(min(psutil.virtual_memory().available + psutil.swap_memory().free, memory_left()))


def stays_in_memory(size: int) -> bool:
    """Without swap, since reading a file again is quicker."""
    return bool(
        size <= _SHARE_FOR_WEIGHTS * min(available_bytes(), psutil.virtual_memory().available)
    )


def stored_expert_bytes(model: nn.Module, stored: Mapping[str, torch.Tensor]) -> int:
    """In a low-bit checkpoint, whose names may have another prefix than the model's."""
    endings = tuple(
        {
            f".{name.rpartition('.')[2]}.{stack}"
            for name, module in model.named_modules()
            for stack in stack_names(module)
        }
    )
    return sum(t.nbytes for n, t in stored.items() if n.endswith(endings) and t.dtype == torch.int8)


def _packed_sizes(weights: list[Weight], stored: Iterable[torch.Tensor]) -> list[int]:
    """Weights that are rounded already are taken to need four bits."""
    if any(isinstance(tensor, Source) for tensor in stored):
        return [weight.packed_bytes(FORMATS["int4"]) for weight in weights]
    return [weight.packed_bytes(weight.format) for weight in weights]


def _float_bytes(model: nn.Module, weights: list[Weight]) -> int:
    packed = {id(module._parameters[w.attribute]) for w in weights for module in w.modules}
    return sum(4 * tensor.numel() for tensor in model.parameters() if id(tensor) not in packed)


def require_memory(name: str, needed: int) -> None:
    available = available_bytes()
    if needed > available:
        raise MemoryError(
            f"{name} needs {needed / 1e9:.1f} GB of memory in low bits, and {available / 1e9:.1f} "
            "GB is available. Close other programs, or choose a smaller model or format."
        )


def warn_of_paging(name: str, size: int) -> None:
    warnings.warn(
        f"{name} has {size / 1e9:.1f} GB of weights, and {available_bytes() / 1e9:.1f} GB of "
        "memory is available. Its experts are read from the disk as needed, which is slower.",
        stacklevel=2,
    )


def existing_folder(path: str | os.PathLike[str]) -> Path:
    """This one, or the nearest above it."""
    folder = Path(path).absolute()
    return next(each for each in (folder, *folder.parents) if os.path.isdir(each))


def plan_conversion(
    name: str,
    model: nn.Module,
    weights: list[Weight],
    stored: Iterable[torch.Tensor],
    offload_folder: str | None,
    prefers_memory: bool,
) -> Spill | None:
    """Where the packed weights go. None: into memory.

    Any model may go to `offload_folder`. Without one, only a mixture that does not fit does.
    """
    sizes, floats = _packed_sizes(weights, stored), _float_bytes(model, weights)
    total, folder = floats + sum(sizes), offload_folder or HF_HOME
    fits = stays_in_memory(total)
    dense = sum(size for weight, size in zip(weights, sizes, strict=True) if not weight.is_stack)
    if (fits and prefers_memory) or (offload_folder is None and (fits or dense == sum(sizes))):
        require_memory(name, total)
        return None
    require_memory(name, floats + max(sizes, default=0) + (0 if offload_folder else dense))
    free = shutil.disk_usage(existing_folder(folder)).free
    # A save may follow, to the same disk.
    if free < 2 * total <= 2 * available_bytes():
        return None
    if free < total:
        raise MemoryError(
            f"{name} needs {total / 1e9:.1f} GB in low bits. {available_bytes() / 1e9:.1f} GB of "
            f"memory is available, and {free / 1e9:.1f} GB of disk in {folder}. Free some, choose "
            "another folder (offload_folder=), or choose a smaller model or format."
        )
    if offload_folder is None:
        warn_of_paging(name, total)
    return Spill(folder, is_paged=not fits)
