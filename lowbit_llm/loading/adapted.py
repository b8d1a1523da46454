"""A second model, with an adapter, over the weights of a first."""

import copy
from typing import Any

from torch import nn


def with_adapter(base: Any, adapter: str) -> Any:
    """`base` stays as it is, so both can run side by side. `adapter` is a folder or a hub name."""
    # New Parameters over the same memory, since loading some adapters assigns to their `data`.
    # Vectors are copied, as an adapter may bring its own biases.
    shared = {
        id(weight): nn.Parameter(weight.data, requires_grad=False)
        for weight in base.parameters()
        if weight.dim() >= 2
    }
    model = copy.deepcopy(base, shared)
    report = model.load_adapter(adapter)
    if unfit := [*report.missing_keys, *report.unexpected_keys, *report.mismatched_keys]:
        raise ValueError(
            f"The adapter {adapter} does not fit this model: see {min(map(str, unfit))}. Name the "
            "model that it was trained on before it."
        )
    return model.eval()
