"""intel-extension-for-pytorch's weight-only multiply, for its last release, 2.8.

It keeps a copy of each weight in its own layout, and takes 4 bits only with evenly spaced levels.
Other formats take a byte per weight there.
"""

from typing import Any

import intel_extension_for_pytorch as ipex
import torch
from intel_extension_for_pytorch.nn.modules import WeightOnlyQuantizedLinear
from intel_extension_for_pytorch.quantization import WoqLowpMode, WoqWeightDtype

from ..formats import PackedWeight
from ..formats.panels import from_panels
from ..kernels.structs import GROUP_SIZE
from .backend import Native, once_per_weight
from .torch_ops import as_stored


@once_per_weight
def _repacked(weight: PackedWeight) -> tuple[Any, torch.Tensor | None]:
    """The layer, and the minimums [rows, parts], which it cannot add itself."""
    format = weight.format
    fields = from_panels(format, weight.panels, weight.groups)
    scales, minimums = fields.scales_and_minimums(format)
    first = format.levels[0]
    if format.levels == tuple(range(first, first + 16)):
        dtype, stored = WoqWeightDtype.INT4, fields.codes[:, ::2] | fields.codes[:, 1::2] << 4
    else:
        levels = torch.tensor(format.levels, dtype=torch.int8)
        dtype, stored, first = WoqWeightDtype.INT8, levels[fields.codes.int()], 0
    group_size = GROUP_SIZE // format.parts
    shape: Any = torch.nn.Linear(fields.codes.shape[1], len(stored), bias=False, device="meta")
    shape.qconfig = ipex.quantization.get_weight_only_quant_qconfig_mapping(
        weight_dtype=dtype, lowp_mode=WoqLowpMode.NONE, group_size=group_size
    ).global_qconfig
    zero_points = torch.full_like(scales, -first)
    layer = WeightOnlyQuantizedLinear.from_float_and_qweight(
        shape, stored.contiguous(), dtype, scales.contiguous(), zero_points, group_size=group_size
    )
    return layer, minimums if format.minimum else None


class Ipex(Native):
    name, runs_ops = "ipex", False

    def linear(self, weight: PackedWeight, inputs: torch.Tensor) -> torch.Tensor:
        layer, minimums = _repacked(weight)
        inputs = as_stored(weight, inputs)
        output: torch.Tensor = layer(inputs)
        if minimums is not None:
            output += inputs.unflatten(1, (minimums.shape[1], -1)).sum(-1) @ minimums.T
        return output[:, : weight.rows]
