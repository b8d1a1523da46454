"""Packed pages in plain torch. csrc/ops.h describes their bytes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from .structs import GROUP_SIZE, PAGE_TOKENS, PANEL_ROWS

_SCALE_BYTES = 4 * PANEL_ROWS


def rotate(values: torch.Tensor) -> torch.Tensor:
    """Multiplies [..., 64] by the normalized Hadamard matrix, adding in the kernels' order."""
    values = values / 8
    for stride in (1, 2, 4, 8, 16, 32):
        low, high = values.unflatten(-1, (-1, 2, stride)).unbind(-2)
        values = torch.stack((low + high, low - high), dim=-2).flatten(-3)
    return values


def _rotate_groups(states: torch.Tensor) -> torch.Tensor:
    return rotate(states.unflatten(-1, (-1, GROUP_SIZE))).flatten(-2)


class Rounded(NamedTuple):
    """Rotated keys or values. A key has a step for each group, and a value one for all."""

    levels: torch.Tensor  # [..., tokens, size]
    steps: torch.Tensor  # [..., tokens, groups or 1]

    @classmethod
    def of(cls, states: torch.Tensor, field: int, bits: int) -> "Rounded":
        """Of keys (field 0) or values (field 1)."""
        runs, bound = _rotate_groups(states), 1 << bits - 1
        runs = runs.unflatten(-1, (1, -1) if field else (-1, GROUP_SIZE))
        below, above = -runs.amin(-1, keepdim=True), runs.amax(-1, keepdim=True)
        steps = torch.where(below >= above, below, -above) / bound
        levels = (runs * torch.where(steps.abs() > 1e-35, 1 / steps, 0)).round()
        return cls(levels.clamp(-bound, bound - 1).flatten(-2), steps[..., 0])

    def states(self) -> torch.Tensor:
        runs = self.levels.unflatten(-1, (self.steps.shape[-1], -1)) * self.steps[..., None]
        return _rotate_groups(runs.flatten(-2))


def _block_bytes(bits: int) -> int:
    return int(_SCALE_BYTES + PANEL_ROWS * GROUP_SIZE * bits // 8)


def head_bytes(sizes: tuple[int, int], bits: int) -> int:
    return int(sum(sizes) // PANEL_ROWS * _block_bytes(bits) + 4 * PAGE_TOKENS)


def _views(
    heads: torch.Tensor, sizes: tuple[int, int], bits: int, field: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The field's scales [heads, panels, groups, 16] and lines [.., groups, lines, 16, 4]."""
    lengths = [size // PANEL_ROWS * _block_bytes(bits) for size in sizes]
    blocks = heads.view(torch.uint8)[:, : sum(lengths)].split(lengths, dim=1)[field]
    panels = (sizes[1] if field else PAGE_TOKENS) // PANEL_ROWS
    blocks = blocks.unflatten(1, (panels, -1, _block_bytes(bits)))
    lines = blocks[..., _SCALE_BYTES:].unflatten(-1, (-1, PANEL_ROWS, 4))
    return blocks[..., :_SCALE_BYTES].view(torch.float32), lines


def unpack(heads: torch.Tensor, sizes: tuple[int, int], bits: int, field: int) -> Rounded:
    """A copy of the keys or values in the bytes [heads, head_bytes] of a page."""
    scales, lines = _views(heads, sizes, bits, field)
    quads = lines if bits == 8 else torch.stack((lines & 15, lines >> 4), dim=4).flatten(3, 4)
    levels = quads.permute(0, 1, 4, 2, 3, 5).flatten(3).flatten(1, 2).float() - (1 << bits - 1)
    if field:
        return Rounded(levels.mT, heads[:, -4 * PAGE_TOKENS :].view(torch.float32)[..., None] * 1)
    return Rounded(levels, scales.mT.flatten(1, 2).clone())


def pack(heads: torch.Tensor, sizes: tuple[int, int], bits: int, field: int, new: Rounded) -> None:
    """The reverse of `unpack`."""
    scales, lines = _views(heads, sizes, bits, field)
    codes = ((new.levels.mT if field else new.levels) + (1 << bits - 1)).to(torch.uint8)
    quads = codes.reshape(*lines.shape[:2], PANEL_ROWS, -1, 16, 4).permute(0, 1, 3, 4, 2, 5)
    lines.copy_(quads if bits == 8 else quads[:, :, :, 0::2] | quads[:, :, :, 1::2] << 4)
    if field:
        scales.fill_(1)
        heads[:, -4 * PAGE_TOKENS :].view(torch.float32).copy_(new.steps[..., 0])
    else:
        scales.copy_(new.steps.unflatten(1, (-1, PANEL_ROWS)).mT)


def _in_int8(values: torch.Tensor) -> torch.Tensor:
    """The floats that inputs [..., a multiple of 64] stand for once a multiply has rounded them."""
    groups = values.unflatten(-1, (-1, GROUP_SIZE))
    steps = groups.abs().amax(-1, keepdim=True) / 127
    return ((groups * torch.where(steps > 1e-35, 1 / steps, 0)).round() * steps).flatten(-2)


def rounded_queries(queries: torch.Tensor) -> torch.Tensor:
    return _rotate_groups(_in_int8(_rotate_groups(queries)))


def weighted_sum(
    weights: torch.Tensor, values: torch.Tensor, bits: int, rounds_weights: bool
) -> torch.Tensor:
    """Softmax weights [..., queries, keys] times stored values [..., keys, size], in integers."""
    levels, steps = Rounded.of(values, 1, bits)
    scaled = F.pad(weights * steps.mT, (0, -weights.shape[-1] % PAGE_TOKENS))
    scaled = _in_int8(scaled) if rounds_weights else scaled
    return _rotate_groups(scaled[..., : weights.shape[-1]] @ levels)
