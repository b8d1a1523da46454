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
    """Of a tree's modules, tensors and forwards, and of every setting that was read from them.

    It is asked in every call, so its loops run in C.
    """

    def __init__(self, root: nn.Module) -> None:
        self._owners: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._values: list[Any] = []
        self._settings: dict[tuple[int, str], tuple[Any, Any]] = {}
        for module in root.modules():
            self._note(vars(module), "forward")
            for table in (module._modules, module._parameters, module._buffers):
                for name in table:
                    self._note(table, name)
        # A loaded adapter adds children, and a user may drop layers.
        containers = (m for m in root.modules() if isinstance(m, nn.ModuleDict | nn.ModuleList))
        self._children = [each._modules for each in containers]
        self._counts = list(map(len, self._children))
        self._tensors = [*root.parameters(), *root.buffers()]
        self._pointers = list(map(torch.Tensor.data_ptr, self._tensors))
        # Loading other bytes into a packed weight can change its format.
        self._packed = [t for t in self._tensors if t.dtype == torch.int8 and not t.is_inference()]
        self._versions = list(map(_version_of, self._packed))

    def _note(self, table: dict[str, Any], name: str) -> None:
        self._owners.append(table)
        self._names.append(name)
        self._values.append(table.get(name))

    def note_setting(self, owner: Any, name: str, value: Any) -> None:
        if isinstance(owner, nn.Module) and not isinstance(value, list | dict):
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
