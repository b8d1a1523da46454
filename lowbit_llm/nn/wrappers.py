"""Modules that PEFT and torch.compile put around others, which changes their tensors' names."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

# The package of a wrapper's class, and the attribute that holds what it wraps.
Kinds = tuple[tuple[str, str], ...]
_COMPILED: Kinds = (("torch._dynamo.", "_orig_mod"),)
_ADAPTED: Kinds = (("peft.", "base_layer"), ("peft.", "original_module"))


def _inner(module: nn.Module | None, kinds: Kinds) -> nn.Module | None:
    if module is None:
        return None
    for package, name in kinds:
        if name in module._modules and any(
            cls.__module__.startswith(package) for cls in type(module).__mro__
        ):
            return _inner(module._modules[name], kinds)
    return module


def has_adapters(model: nn.Module) -> bool:
    return any(_inner(module, _ADAPTED) is not module for module in model.modules())


def wrapped_model(model: Any) -> Any:
    """The model inside a PeftModel or a compiled module. Any other is returned as it is."""
    model = _inner(model, _COMPILED)
    return wrapped_model(model.get_base_model()) if hasattr(model, "get_base_model") else model


@contextmanager
def unwrapped(model: nn.Module, adapters: bool = True) -> Iterator[None]:
    """Inside, submodules stand in their wrappers' places. `adapters=False` leaves PEFT's."""
    kinds = _COMPILED + _ADAPTED if adapters else _COMPILED
    places = [
        (owner._modules, name, child)
        for owner in model.modules()
        for name, child in owner._modules.items()
        if _inner(child, kinds) is not child
    ]
    try:
        for table, name, wrapper in places:
            table[name] = _inner(wrapper, kinds)
        yield
    finally:
        for table, name, wrapper in places:
            table[name] = wrapper
