"""Watching a model's modules while it runs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def replacing_forwards(modules: Iterable[nn.Module], forward: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile each calls `forward(module, ...)`, unless somebody has replaced its forward."""
    replaced = [module for module in dict.fromkeys(modules) if "forward" not in vars(module)]
    for module in replaced:
        module.forward = partial(forward, module)
    try:
        yield
    finally:
        for module in replaced:
            del module.forward
