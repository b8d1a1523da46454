"""Any device that torch has, such as XPU and MPS. Weights are unpacked a slab at a time."""

from functools import cache

import torch
import torch.nn.functional as F

from ..formats import PackedWeight, reference
from ..formats.panels import from_panels
from ..kernels.structs import GROUP_SIZE, PANEL_ROWS
from .backend import Backend, slabs

_IDS_AT_ONCE = 64


@cache
def _rotation(device: torch.device) -> torch.Tensor:
    return reference.rotate(torch.eye(GROUP_SIZE, dtype=torch.float32)).to(device)


def as_stored(weight: PackedWeight, inputs: torch.Tensor) -> torch.Tensor:
    """Inputs reordered, scaled and rotated as the stored columns are: [tokens, padded columns]."""
    inputs = inputs if weight.input_order is None else inputs[:, weight.input_order]
    inputs = F.pad(inputs, (0, -weight.columns % GROUP_SIZE)) * weight.input_scale
    if weight.format.rotated:
        inputs = (inputs.unflatten(1, (-1, GROUP_SIZE)) @ _rotation(inputs.device)).flatten(1)
    return inputs


def _stored_values(weight: PackedWeight, panels: torch.Tensor) -> torch.Tensor:
    return from_panels(weight.format, panels, weight.groups).values(weight.format)


def multiply_stored(weight: PackedWeight, inputs: torch.Tensor) -> torch.Tensor:
    """For inputs that are `as_stored`."""
    parts = [inputs @ _stored_values(weight, slab.panels).T for slab in slabs(weight)]
    return torch.cat(parts, 1)[:, : weight.rows]


class TorchOps(Backend):
    name = "torch"

    def linear(self, weight: PackedWeight, inputs: torch.Tensor) -> torch.Tensor:
        return multiply_stored(weight, as_stored(weight, inputs))

    def values(self, weight: PackedWeight) -> torch.Tensor:
        return reference.decode(weight)

    def rows(self, weight: PackedWeight, ids: torch.Tensor) -> torch.Tensor:
        parts = []
        for some in ids.split(_IDS_AT_ONCE):
            values = _stored_values(weight, weight.panels[some // PANEL_ROWS])
            starts = torch.arange(len(some), device=ids.device) * PANEL_ROWS
            parts.append(values[starts + some % PANEL_ROWS])
        return reference.as_float_weights(weight, torch.cat(parts))
