"""Device maps: layers on several devices, experts beside them, and weights that stay on disk.

Each layer computes where it lies. For "cpu" and "disk" that is the CPU, whose kernels read packed
weights faster than a bus could carry them to a GPU. A weight on disk is a mapped file, which the
operating system reads as it is needed and drops when memory is short.
"""

import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import infer_auto_device_map
from accelerate.utils import check_device_map, find_device, send_to_device
from torch import nn

from ..checkpoints.spill import Spill
from ..devices.memory import free_bytes
from ..executors.expert_cache import expert_caches, set_offload
from ..generation.runtime import runtime_of
from ..kernels.memory import is_file_backed
from ..nn.cache_argument import CACHE_ARGUMENT
from ..private_names import unsplit_module_names
from ..quantize.request import Placement
from .memory_needs import Needs, tensors_of
from .memory_plan import Budget, Share, choose_device_map, indexed, usable_bytes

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


def _host_map(model: Any, max_memory: dict[Any, Any] | None) -> dict[str, Any]:
    """For a model that no GPU takes."""
    memory = {key: size for key, size in (max_memory or {}).items() if key in ("cpu", "disk")}
    if not memory:  # the load has decided already whether its weights stay in memory
        return {"": "cpu"}
    return dict(infer_auto_device_map(model, memory, unsplit_module_names(model)))


def _places(model: nn.Module, device_map: dict[str, Any]) -> dict[int, Any]:
    """By the id of each tensor. The longest name decides. A tied weight follows its first owner."""
    places: dict[int, Any] = {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        while name and name not in device_map:
            name = name.rpartition(".")[0]
        places[id(tensor)] = device_map.get(name, tensor.device)
    return places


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


def _divide_memory(model: nn.Module, shares: list[Share], budget: Budget, needs: Needs) -> None:
    """Between the caches of experts and those of sequences."""
    spare = []
    for share in shares:
        offloads, left = share.divide_rest(budget)
        spare += [left] if share.layers else []
        for stack, offload in offloads:
            set_offload(stack.module, offload)
    if spare and all(share.device in budget.gpus for share in shares):
        runtime_of(model).cache_bytes = budget.cache_bytes(needs, needs.layers) + min(spare)


def _move(model: nn.Module, devices: dict[int, torch.device]) -> None:
    """Each tensor goes straight to its own device, so no GPU ever holds more than its share."""
    # `_apply` may make new Parameters. These keep the old ones' ids in use.
    tensors, moved = {id(each): each for each in tensors_of(model)}, dict[int, torch.Tensor]()

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in tensors and id(tensor) not in moved:
            moved[id(tensor)] = tensor.to(devices[id(tensor)])
        return moved.get(id(tensor), tensor)

    nn.Module._apply(model, move)


def check_devices(placement: Placement) -> None:
    """Before a conversion, which takes minutes."""
    if isinstance(placement.device_map, dict):
        for device in set(placement.device_map.values()) - {"disk"}:
            indexed(device)
    elif placement.device_map is not None:
        Budget.of(placement.max_memory)


def place(model: Any, placement: Placement) -> None:
    """For a model that is wholly on the CPU."""
    device_map, needs, budget = placement.device_map, None, None
    if placement.max_memory and not isinstance(device_map, str):
        warnings.warn('max_memory is ignored without device_map="auto".', stacklevel=2)
    if device_map is None:
        return
    if isinstance(device_map, dict):
        check_device_map(model, device_map)
    elif (budget := Budget.of(placement.max_memory)).gpus:
        device_map = choose_device_map(needs := Needs(model), budget, device_map)
    if not isinstance(device_map, dict):
        device_map = _host_map(model, placement.max_memory)
    devices = {name: indexed("cpu" if at == "disk" else at) for name, at in device_map.items()}
    modules, is_split = dict(model.named_modules()), len(set(devices.values())) > 1
    if is_split and (unknown := sorted(devices.keys() - modules.keys())):
        raise ValueError(
            f"The device map names {unknown[0]}, which is not a module. Map its owner."
        )
    destinations = _places(model, devices)
    if not is_split:  # buffers that are not saved need no entry
        destinations = dict.fromkeys(destinations, next(iter(devices.values())))

    gpus = [each for each in dict.fromkeys(devices.values()) if each.type != "cpu"]
    if gpus:
        needs = needs or Needs(model)
        shares = [Share(needs, gpu, lambda tensor: destinations[id(tensor)]) for gpu in gpus]
        for share in shares:
            share.require_room()
        usable = {gpu: size for gpu in gpus if (size := usable_bytes(gpu)) is not None}
        _divide_memory(model, shares, budget or Budget(usable), needs)
    places = _places(model, device_map)
    on_disk = [each for each in model.parameters() if places[id(each)] == "disk"]
    _move_to_disk(on_disk, placement.offload_folder)
    if len(set(device_map.values())) > 1 or on_disk:
        model.hf_device_map = dict(device_map)
    if gpus:
        _move(model, destinations)
    for name, device in devices.items() if is_split else ():
        visit = _Visit(device)
        modules[name].register_forward_pre_hook(visit.to_own_device, with_kwargs=True)
        modules[name].register_forward_hook(visit.to_callers_device)


def _forget_map(model: nn.Module) -> None:
    vars(model).pop("hf_device_map", None)
    runtime_of(model).cache_bytes = None
    for module in model.modules():
        set_offload(module, None)
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in list(hooks.items()):
                if isinstance(getattr(hook, "__self__", None), _Visit):
                    del hooks[key]
                    module._forward_pre_hooks_with_kwargs.pop(key, None)


def prepare_move(model: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """If `convert` takes the model to one device, checks its room, and undoes any device map."""
    now = {each.device for each in model.parameters()}
    targets = {convert(torch.empty(0, dtype=torch.float32, device=each)).device for each in now}
    if len(targets) != 1 or targets == now:
        return
    if free_bytes(target := targets.pop()) is not None:
        caches = (each.copies for each in expert_caches(model) if each.device == target)
        released = sum(each.nbytes for each in caches if each is not None)
        Share(Needs(model), target, lambda _: target).require_room(released)
    _forget_map(model)
