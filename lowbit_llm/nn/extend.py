"""Adds behaviour to one module instance by giving it a subclass of its class.

Unlike bound methods stored on the instance, this makes no reference cycle, so `del model` frees the
weights at once. The subclass keeps the stock name and module, by which transformers knows a class.
"""

from dataclasses import is_dataclass
from functools import cache
from typing import Any

from torch import nn

Mixins = tuple[type, ...]


def _recipe(cls: type) -> tuple[Mixins, type, Mixins]:
    return vars(cls).get("_lowbit_recipe", ((), cls, ()))


def stock_class(module: nn.Module) -> type:
    return _recipe(type(module))[1]


def _blank_instance(before: Mixins, stock: type, after: Mixins) -> nn.Module:
    return object.__new__(_subclass(before, stock, after))


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    return _blank_instance, _recipe(type(module)), module.__getstate__()


@cache
def _subclass(before: Mixins, stock: type, after: Mixins) -> type:
    namespace = {
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "__doc__": stock.__doc__,
        "__reduce_ex__": _reduce,
        "_lowbit_recipe": (before, stock, after),
    }
    return type(stock.__name__, (*before, stock, *after), namespace)


def extend(module: nn.Module, mixin: type, *, override: bool = True) -> None:
    """Without `override`, the stock class's own methods win over the mixin's."""
    if isinstance(module, mixin):
        return
    before, stock, after = _recipe(type(module))
    if override:
        module.__class__ = _subclass((mixin, *before), stock, after)
    else:
        module.__class__ = _subclass(before, stock, (*after, mixin))


def restore(module: nn.Module) -> None:
    """Undoes every `extend`, and drops the attributes that the mixins stored."""
    module.__class__ = stock_class(module)
    for name in [name for name in vars(module) if name.startswith("_lowbit_")]:
        del vars(module)[name]


class Transient:
    """Holds derived state, such as pointers, that a copy or pickle of its owner must not carry."""

    value: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Transient, ()


def drop_transients(owner: object) -> None:
    """Those in its attributes, and in the dataclasses among them."""
    for kept in getattr(owner, "__dict__", {}).values():
        if isinstance(kept, Transient):
            kept.value = None
        elif is_dataclass(kept):
            drop_transients(kept)
