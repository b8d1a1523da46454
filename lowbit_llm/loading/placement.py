"""accelerate's device maps: layers on several devices, and weights that stay on disk.

Each layer computes where it lies. For "cpu" and "disk" that is the CPU, whose kernels read packed
weights faster than a bus could carry them to a GPU. A weight on disk is a mapped file, which the
operating system reads as it is needed and drops when memory is short.
"""

import warnings
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import infer_auto_device_map
from accelerate.utils import check_device_map, find_device, get_balanced_memory, send_to_device
from torch import nn

from ..checkpoints.spill import Spill
from ..kernels.memory import is_file_backed
from ..nn.cache_argument import CACHE_ARGUMENT
from ..private_names import unsplit_module_names
from ..quantize.request import Placement

_STAY = [CACHE_ARGUMENT, "past_key_values"]


@dataclass
class _Visit:
    """Hooks that take a call's tensors to a module's device, and its result back."""

    device: torch.device
    home: torch.device | None = None

    def to_own_device(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self.home = find_device((args, kwargs))
        return send_to_device((args, kwargs), self.device, skip_keys=_STAY)

    def to_callers_device(self, module: nn.Module, args: Any, output: Any) -> Any:
        return send_to_device(output, self.home or self.device, skip_keys=_STAY)


def _resolved(model: Any, placement: Placement) -> dict[str, Any]:
    if isinstance(placement.device_map, dict):
        check_device_map(model, placement.device_map)
        return dict(placement.device_map)
    memory, whole = placement.max_memory, unsplit_module_names(model)
    if placement.device_map != "sequential":
        low_zero = placement.device_map == "balanced_low_0"
        memory = get_balanced_memory(model, memory, whole, low_zero=low_zero)
    return dict(infer_auto_device_map(model, memory, whole))


def _move_to_disk(parameters: list[nn.Parameter], folder: str | None) -> None:
    resident = [p for p in parameters if p.dtype == torch.int8 and not is_file_backed(p)]
    if not resident:
        return
    if folder is None:
        raise ValueError(
            "The device map leaves weights on disk. Pass offload_folder=, or save the model with "
            "save_low_bit and load that, whose files then serve."
        )
    with closing(Spill(folder)) as spill:
        for parameter in resident:
            parameter.data = spill.keep(parameter)


def place(model: Any, placement: Placement) -> None:
    """For a model that is wholly on the CPU."""
    if placement.max_memory and not isinstance(placement.device_map, str):
        warnings.warn('max_memory is ignored without device_map="auto".', stacklevel=2)
    if placement.device_map is None:
        return
    device_map = _resolved(model, placement)
    on_disk = {
        id(parameter): parameter
        for name, parameter in model.named_parameters(remove_duplicate=False)
        for prefix, place in device_map.items()
        if place == "disk" and f"{name}.".startswith(f"{prefix}." if prefix else "")
    }
    _move_to_disk(list(on_disk.values()), placement.offload_folder)
    devices = {
        name: torch.device("cpu" if each == "disk" else each) for name, each in device_map.items()
    }
    if len(set(device_map.values())) > 1 or on_disk:
        model.hf_device_map = device_map
    if len(set(devices.values())) == 1:
        model.to(next(iter(devices.values())))
        return
    modules = dict(model.named_modules())
    for name, device in sorted(devices.items()):
        if name not in modules:
            raise ValueError(f"The device map names {name}, which is not a module. Map its owner.")
        visit = _Visit(device)
        modules[name].to(device).register_forward_pre_hook(visit.to_own_device, with_kwargs=True)
        modules[name].register_forward_hook(visit.to_callers_device)
