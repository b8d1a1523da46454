"""The formats in plain torch: the specification that the native code is tested against."""

import torch
import torch.nn.functional as F

from ..kernels.packed_pages import rotate
from ..kernels.structs import GROUP_SIZE
from .packed import PackedWeight
from .panels import from_panels
from .table import NARROW_BOUND


def _in_input_order(weight: PackedWeight, values: torch.Tensor) -> torch.Tensor:
    """From [..., padded columns] as they are stored."""
    values = values[..., : weight.columns]
    return values if weight.input_order is None else values[..., weight.input_order.argsort()]


def as_float_weights(weight: PackedWeight, values: torch.Tensor) -> torch.Tensor:
    """From rows of stored values, [n, padded columns], to [n, columns]."""
    if weight.format.rotated:
        values = rotate(values.unflatten(1, (-1, GROUP_SIZE))).flatten(1)
    return _in_input_order(weight, values * weight.input_scale)


def decode(weight: PackedWeight) -> torch.Tensor:
    """The float32 matrix [rows, columns] that the packed weight stands for."""
    values = from_panels(weight.format, weight.panels, weight.groups).values(weight.format)
    return as_float_weights(weight, values[: weight.rows])


def round_inputs(weight: PackedWeight, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Integers [..., groups, 64] and scales [..., groups, 1] for inputs [..., columns]."""
    inputs = inputs if weight.input_order is None else inputs[..., weight.input_order]
    padded = F.pad(inputs.float(), (0, -weight.columns % GROUP_SIZE)) * weight.input_scale
    values = padded.unflatten(-1, (-1, GROUP_SIZE))
    if weight.format.rotated:
        values = rotate(values)
    places = torch.arange(GROUP_SIZE, device=values.device)
    headroom = torch.where(places % 32 < 24, weight.format.headroom, 1.0)
    scales = (values.abs() * headroom).amax(-1, keepdim=True) / 127
    if weight.format.level_bound <= NARROW_BOUND:
        # Inputs 0, 1 of every four, and inputs 2, 3, must each give a 16-bit dot product.
        sums = values.abs()
        for half in (32, 16, 8, 4):
            sums = sums[..., :half] + sums[..., half:]
        heavier = (sums[..., 0::2] + sums[..., 1::2]).amax(-1, keepdim=True)
        scales = scales.maximum(heavier / (32767 // weight.format.level_bound - 17))
    return (values * torch.where(scales > 1e-35, 1 / scales, 0)).round(), scales


def as_rounded(weight: PackedWeight, inputs: torch.Tensor) -> torch.Tensor:
    """The floats that the inputs stand for once they are rounded for this weight."""
    values = torch.mul(*round_inputs(weight, inputs))
    values = values @ rotate(torch.eye(GROUP_SIZE)) if weight.format.rotated else values
    return _in_input_order(weight, values.flatten(-2) / weight.input_scale)


def linear(weight: PackedWeight, inputs: torch.Tensor) -> torch.Tensor:
    """inputs [tokens, columns] times the weight, rounded at each step as the kernels do."""
    format = weight.format
    fields = from_panels(format, weight.panels, weight.groups)
    weight_scales, minimums = fields.scales_and_minimums(format)
    levels = torch.tensor(format.levels, dtype=torch.float32)[fields.codes.int()]
    integers, input_scales = round_inputs(weight, inputs)
    levels, integers = (
        x.flatten(1).unflatten(1, (-1, GROUP_SIZE // format.parts)) for x in (levels, integers)
    )

    def fused_multiply_add(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
        return (a.double() * b.double() + c.double()).float()

    totals = torch.zeros(len(inputs), len(levels))
    for part in range(levels.shape[1]):
        input_scale = input_scales[:, part // format.parts]
        sums = integers[:, part] @ levels[:, part].T  # exact: below 2^24
        totals = fused_multiply_add(sums, input_scale * weight_scales[:, part], totals)
        if format.minimum:
            input_totals = input_scale * integers[:, part].sum(-1, keepdim=True)
            totals = fused_multiply_add(minimums[:, part], input_totals, totals)
    return totals[:, : weight.rows]
