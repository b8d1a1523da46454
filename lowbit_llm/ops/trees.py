"""Walks through everything that an op is made of."""

from collections.abc import Callable, Hashable
from dataclasses import is_dataclass, replace
from typing import Any, TypeVar

import torch

from ..formats import PackedWeight
from ..state.layout import KVPlace, RecurrentPlace

Tree = TypeVar("Tree")

_LEAVES = torch.Tensor, PackedWeight, KVPlace, RecurrentPlace


def map_leaves(tree: Tree, change: Callable[[Any], Any]) -> Tree:
    """The same op or operand, with `change` applied to its tensors, packed weights and stores."""
    value: Any = tree
    if isinstance(value, _LEAVES):
        value = change(value)
    elif is_dataclass(value) and not isinstance(value, type):
        value = replace(value, **{k: map_leaves(each, change) for k, each in vars(value).items()})
    elif type(value) is tuple:
        value = tuple(map_leaves(each, change) for each in value)
    return value  # type: ignore[no-any-return]


def key_of(tree: Any, leaf_key: Callable[[Any], Hashable]) -> Hashable:
    """Equal for ops that differ only in leaves with equal keys."""
    if isinstance(tree, _LEAVES):
        return leaf_key(tree)
    if is_dataclass(tree):
        kind: type = type(tree)
        return kind, *(key_of(each, leaf_key) for each in vars(tree).values())
    return tuple(key_of(each, leaf_key) for each in tree) if isinstance(tree, tuple) else tree
