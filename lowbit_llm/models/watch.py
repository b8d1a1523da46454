"""Notices when a model no longer is what its ops were built from."""

import copy
import operator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

_version_of = operator.attrgetter("_version")
_MISSING = object()


class Watch:
    """Of some trees' modules, tensors and forwards, and of every setting that was read from them.

    It is asked in every call, so its loops run in C.
    """

    def __init__(self) -> None:
        self._owners: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._values: list[Any] = []
        self._settings: dict[tuple[int, str], tuple[Any, Any]] = {}
        self._children: list[dict[str, Any]] = []
        self._tensors: list[torch.Tensor] = []
        self._packed: list[torch.Tensor] = []
        self._counts, self._pointers, self._versions = list[int](), list[int](), list[int]()

    def add(self, root: nn.Module) -> None:
        for module in root.modules():
            self._note(vars(module), "forward")
            for table in (module._modules, module._parameters, module._buffers):
                for name in table:
                    self._note(table, name)
            # A loaded adapter adds children, and a user may drop layers.
            if isinstance(module, nn.ModuleDict | nn.ModuleList):
                self._children.append(module._modules)
                self._counts.append(len(module))
        for tensor in (*root.parameters(), *root.buffers()):
            self._tensors.append(tensor)
            self._pointers.append(tensor.data_ptr())
            # Loading other bytes into a packed weight can change its format.
            if tensor.dtype == torch.int8 and not tensor.is_inference():
                self._packed.append(tensor)
                self._versions.append(tensor._version)

    def add_child(self, parent: nn.Module, name: str) -> None:
        self._note(parent._modules, name)
        self.add(parent.get_submodule(name))

    def _note(self, table: dict[str, Any], name: str) -> None:
        self._owners.append(table)
        self._names.append(name)
        self._values.append(table.get(name))

    def note_setting(self, owner: Any, name: str, value: Any) -> None:
        # A decoder comes as a weak proxy. Its attributes hold this watch, so they must not be held.
        if issubclass(type(owner), nn.Module) and not isinstance(value, list | dict):
            self._note(vars(owner), name)
        else:
            self._settings[id(owner), name] = (
                owner,
                copy.deepcopy(value) if value is not _MISSING else value,
            )

    def is_unchanged(self) -> bool:
        return (
            all(map(operator.is_, map(dict.get, self._owners, self._names), self._values))
            and list(map(len, self._children)) == self._counts
            and list(map(torch.Tensor.data_ptr, self._tensors)) == self._pointers
            and list(map(_version_of, self._packed)) == self._versions
            and all(
                getattr(owner, name, _MISSING) == value
                for (_, name), (owner, value) in self._settings.items()
            )
        )


class Watched:
    """Stands in for a module or a config, and tells the watch of every setting that is read."""

    def __init__(self, target: Any, path: str, watch: Watch | None) -> None:
        self.target, self.path, self._watch = target, path, watch

    def __getattr__(self, name: str) -> Any:
        value, path = getattr(self.target, name, _MISSING), f"{self.path}.{name}".lstrip(".")
        if self._watch is not None and not isinstance(value, nn.Module | torch.Tensor):
            self._watch.note_setting(self.target, name, value)
        if value is _MISSING:
            raise AttributeError(f"it has no {path}")
        is_owner = isinstance(value, nn.Module | PreTrainedConfig)
        return Watched(value, path, self._watch) if is_owner else value

    def first(self, *names: str) -> Any:
        """The first of these that it has and that is not None. Otherwise None."""
        found = (getattr(self, name, None) for name in names)
        return next((each for each in found if each is not None), None)
