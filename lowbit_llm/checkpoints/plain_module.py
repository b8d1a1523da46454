"""Saving and loading a converted module that is not a transformers model, and has no config."""

from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

from ..nn.experts import install_packed_stack
from ..nn.layers import PACKABLE, install_packed
from ..nn.stacks import stack_names, stack_shape
from .atomic import finish_interrupted_save, replacing_files
from .destination import check_folder
from .files import read_tensors

FILE = "lowbit_module.safetensors"
_VERSION = {"lowbit_llm.module": "1"}


def _tensors(module: nn.Module) -> list[list[str]]:
    """For each tensor of the state, all its names."""
    names: dict[int, list[str]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        names.setdefault(id(tensor), []).append(name)
    return list(names.values())


def save_module(module: nn.Module, folder: Path) -> None:
    check_folder(folder)
    state = module.state_dict()
    tensors = {names[0]: state[names[0]].contiguous() for names in _tensors(module)}
    ties = {name: names[0] for names in _tensors(module) for name in names[1:]}
    with replacing_files(folder) as staging:
        save_file(tensors, staging / FILE, {"format": "pt", **_VERSION, **ties})


def load_module(module: nn.Module, folder: Path) -> None:
    """Fills a module of the saved one's structure, whose weights may be on the meta device."""
    finish_interrupted_save(folder)
    if not (folder / FILE).is_file():
        missing = f"{folder} has no {FILE}" if folder.is_dir() else f"There is no folder {folder}"
        raise FileNotFoundError(f"{missing}. Name one that this module's save_low_bit wrote.")
    tensors = read_tensors([str(folder / FILE)], "cpu")
    with safe_open(folder / FILE, "pt") as file:
        metadata = file.metadata() or {}
    if not _VERSION.items() <= metadata.items():
        raise ValueError(f"{folder / FILE} has another format version. Upgrade lowbit_llm.")
    parameters = {name: nn.Parameter(tensor, False) for name, tensor in tensors.items()}
    state = {name: parameters.get(metadata.get(name, name)) for name in module.state_dict()}
    try:
        if absent := [name for name, tensor in state.items() if tensor is None]:
            raise ValueError(f"it lacks {absent[0]}")
        if unused := tensors.keys() - state.keys():
            raise ValueError(f"the module has no {min(unused)}")
        for name, owner in module.named_modules():
            packed = state.get(f"{name}.weight".lstrip("."))
            if isinstance(owner, PACKABLE) and packed is not None and packed.dtype == torch.int8:
                install_packed(owner, packed)
            for stack in stack_names(owner):
                packed = state[f"{name}.{stack}".lstrip(".")]
                if packed is not None and packed.dtype == torch.int8:
                    install_packed_stack(owner, stack, packed, stack_shape(owner, stack))
        floats = {
            name: tensors[metadata.get(name, name)]
            for name, tensor in module.state_dict(keep_vars=True).items()
            if tensor is not state[name]
        }
        module.load_state_dict(floats, strict=False, assign=True)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{folder} does not fit this module: {error}") from None
    module.requires_grad_(False)
