"""The formats in plain torch: the specification that the native code is tested against."""

import torch
import torch.nn.functional as F

from ..kernels.structs import GROUP_SIZE, PANEL_ROWS
from .packed import PackedWeight
from .table import Format

_NARROW_BOUND = 32


def rotate(values: torch.Tensor) -> torch.Tensor:
    """Multiplies [..., 64] by the normalized Hadamard matrix, adding in the kernels' order."""
    values = values / 8
    for stride in (1, 2, 4, 8, 16, 32):
        low, high = values.unflatten(-1, (-1, 2, stride)).unbind(-2)
        values = torch.stack((low + high, low - high), dim=-2).flatten(-3)
    return values


def unpack(weight: PackedWeight) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Levels [rows, groups, 64], and scales and minimums [rows, groups, 1], as float32."""
    format, blocks = weight.format, weight.blocks
    codes_at = 2 * PANEL_ROWS * (2 if format.has_minimum else 1)
    halves = blocks[..., :codes_at].clone().view(torch.float16).float()
    scales = halves[..., :PANEL_ROWS]
    minimums = halves[..., PANEL_ROWS:] if format.has_minimum else torch.zeros_like(scales)

    lines = blocks[..., codes_at:].unflatten(
        -1, (-1, PANEL_ROWS, 4)
    )  # [panel, group, line, row, 4]
    if format.bits == 4:
        lines = torch.stack((lines & 15, lines >> 4), dim=3).flatten(2, 3)
    elif format.bits == 6:
        three = lines.unflatten(2, (-1, 3)).unbind(3)
        fourth = three[0] >> 6 | three[1] >> 6 << 2 | three[2] >> 6 << 4
        lines = torch.stack([line & 63 for line in three] + [fourth], dim=3).flatten(2, 3)
    codes = lines.transpose(2, 3).flatten(3)  # [panel, group, row, 64]
    levels = torch.tensor(format.levels, dtype=torch.float32)[codes.int()]

    def by_row(values: torch.Tensor) -> torch.Tensor:
        return values.transpose(1, 2).flatten(0, 1)[: weight.rows]

    return by_row(levels), by_row(scales[..., None]), by_row(minimums[..., None])


def encode(format: Format, codes: torch.Tensor, scales: torch.Tensor) -> PackedWeight:
    """Packs given uint8 codes [rows, columns] and float16 scales [rows, groups or 1] unchanged."""
    if format.bits not in (4, 8) or format.has_minimum or format.rotated:
        raise ValueError(f"{format.name} cannot take codes as they are")
    rows, columns = codes.shape
    weight = PackedWeight.allocate(format, rows, torch.ones(columns))
    panels, groups, _ = weight.blocks.shape
    codes = F.pad(codes, (0, -columns % GROUP_SIZE, 0, -rows % PANEL_ROWS))
    lines = codes.view(panels, PANEL_ROWS, groups, -1, 4).permute(0, 2, 3, 1, 4)
    if format.bits == 4:
        lines = lines[:, :, 0::2] | lines[:, :, 1::2] << 4
    scales = F.pad(scales.half().expand(rows, groups), (0, 0, 0, -rows % PANEL_ROWS))
    scale_bytes = scales.view(panels, PANEL_ROWS, groups).mT.contiguous().view(torch.uint8)
    weight.blocks.copy_(torch.cat((scale_bytes, lines.flatten(2)), dim=-1))
    return weight


def decode(weight: PackedWeight) -> torch.Tensor:
    """The float32 matrix [rows, columns] that the packed weight stands for."""
    levels, scales, minimums = unpack(weight)
    values = levels * scales + minimums
    if weight.format.rotated:
        values = rotate(values)
    return (values.flatten(1) * weight.input_scale)[:, : weight.columns]


def round_inputs(weight: PackedWeight, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Integers [tokens, groups, 64] and scales [tokens, groups, 1] for inputs [tokens, columns]."""
    padded = F.pad(inputs.float(), (0, -weight.columns % GROUP_SIZE)) * weight.input_scale
    values = padded.unflatten(-1, (-1, GROUP_SIZE))
    if weight.format.rotated:
        values = rotate(values)
    scales = values.abs().amax(-1, keepdim=True) / 127
    if weight.format.level_bound <= _NARROW_BOUND:
        # Inputs 0, 1 of every four, and inputs 2, 3, must each give a 16-bit dot product.
        sums = values.abs()
        for half in (32, 16, 8, 4):
            sums = sums[..., :half] + sums[..., half:]
        heavier = (sums[..., 0::2] + sums[..., 1::2]).amax(-1, keepdim=True)
        scales = scales.maximum(heavier / (32767 // weight.format.level_bound - 17))
    return (values * torch.where(scales > 1e-35, 1 / scales, 0)).round(), scales


def linear(weight: PackedWeight, inputs: torch.Tensor) -> torch.Tensor:
    """inputs [tokens, columns] times the weight, rounded at each step as the kernels do."""
    levels, weight_scales, minimums = unpack(weight)
    integers, input_scales = round_inputs(weight, inputs)

    def fused_multiply_add(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
        return (a.double() * b.double() + c.double()).float()

    totals = torch.zeros(len(inputs), weight.rows)
    for group in range(levels.shape[1]):
        sums = integers[:, group] @ levels[:, group].T  # exact: below 2^24
        scales = input_scales[:, group] * weight_scales[:, group].T
        totals = fused_multiply_add(sums, scales, totals)
        if weight.format.has_minimum:
            input_totals = input_scales[:, group] * integers[:, group].sum(-1, keepdim=True)
            totals = fused_multiply_add(minimums[:, group].T, input_totals, totals)
    return totals
