"""Launches the kernels on packed weights. Nothing waits for the device, so a graph can hold it."""

import math
import struct
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache, lru_cache
from typing import Any

import torch
import triton
from triton import cdiv, next_power_of_2

from ..formats import Format, PackedWeight
from ..formats.table import NARROW_BOUND
from ..kernels.experts import padded_rows
from ..kernels.structs import GROUP_SIZE, PANEL_ROWS
from . import triton_kernels as kernels
from . import triton_multiplies
from .backend import Backend, once_per_weight
from .triton_kernels import Heads, Rounded
from .triton_multiplies import Tile

_IS_INTERPRETED = not isinstance(kernels.round_inputs, triton.JITFunction)
_FEW_SLOTS = 256
_MOST_SHARED_TERMS = 32  # each takes 2 KB of shared memory, of which some GPUs have 99 KB
ITEMS = 16  # groups per program, where each is handled by itself


@cache
def ptx_capability(device: object) -> int:
    """Of the current `device`, such as 90 for Hopper. It is 0 for the interpreter and for ROCm."""
    if _IS_INTERPRETED:
        return 0
    target = triton.runtime.driver.active.get_current_target()
    return int(target.arch) if target.backend == "cuda" else 0


def _capability() -> int:
    return ptx_capability(_IS_INTERPRETED or triton.runtime.driver.active.get_current_device())


def launch(kernel: Any, grid: tuple[int, ...], /, *arguments: Any, **options: Any) -> None:
    early = {"launch_pdl": True} if _capability() >= 90 else {}  # see follow_last_kernel
    kernel[grid](*arguments, **options, **early, enable_fp_fusion=False)


@lru_cache(maxsize=None, typed=True)
def constants(settings: Any) -> Any:
    """A named tuple for a kernel. Older Triton takes only wrapped fields for constants."""
    return (
        settings if _IS_INTERPRETED else type(settings)(*map(triton.language.constexpr, settings))
    )


def made_current(device: torch.device) -> Any:
    """Triton launches on the current device, whatever the tensors'."""
    return getattr(torch.get_device_module(device), "device", nullcontext)(device)


@once_per_weight
def _words(weight: PackedWeight) -> torch.Tensor:
    return weight.panels.view(torch.int32)


@cache
def _layout(format: Format, has_ptx: bool) -> kernels.Layout:
    first, bound, common = format.levels[0], format.level_bound, math.gcd(format.bits, 8)
    layout = kernels.Layout(
        *(format.bits, format.parts, int(format.scale_type), int(format.minimum)),
        format.rotated,
        *(format.header_bytes, format.block_bytes, format.factor_bytes),
        format.headroom,
        32767 // bound - 17 if bound <= NARROW_BOUND else 0,
        format.levels != tuple(range(first, first + len(format.levels))),
        *(has_ptx, format.bits // common, 8 // common),
        *struct.unpack("<i", bytes([128 + first] * 4)),
        *struct.unpack("<4i", struct.pack("16b", *(format.levels * 4)[:16])),
    )
    return constants(layout)  # type: ignore[no-any-return]


def layout_of(weight: PackedWeight) -> kernels.Layout:
    return _layout(weight.format, _capability() > 0)


def plain(rows: torch.Tensor) -> Heads:
    """Of a dense tensor [tokens, size] or [tokens, heads, size]."""
    return Heads(
        rows, rows.numel() // len(rows), rows.shape[-1], 1, rows.shape[-1] * (rows.dim() == 3)
    )


def room_for_inputs(weight: PackedWeight, tokens: int, heads: int = 1) -> Rounded:
    scales = weight.input_scale.new_empty(tokens, heads, weight.groups)
    integers = scales.new_empty(*scales.shape, GROUP_SIZE, dtype=torch.int8)
    return Rounded(integers, scales, weight.groups, weight.input_scale, weight.input_order)


def round_rows(weight: PackedWeight, inputs: Heads, tokens: int, heads: int = 1) -> Rounded:
    rounded = room_for_inputs(weight, tokens, heads)
    count = rounded.scales.numel()
    grid = (cdiv(count, ITEMS),)
    launch(kernels.round_inputs, grid, inputs, count, heads, rounded, layout_of(weight), ITEMS)
    return rounded


def tile_for(tokens: int, terms: int) -> tuple[Tile, int]:
    """The tile and its warps. `terms` is the number of floats that a group adds to a total."""
    ahead = 64 * (_capability() >= 90)
    if tokens == 1 and _capability():
        return Tile(1, 16, 32, 1, False, ahead), 4
    if tokens <= 16 and next_power_of_2(tokens) * terms <= _MOST_SHARED_TERMS and _capability():
        return Tile(next_power_of_2(tokens), 16, 16, 1, True, ahead), 8
    if tokens <= 32:
        return Tile(16, 16, 1, 6, True, 0), 1
    return Tile(128, 64, 1, 3, True, 0), 4


def multiply(
    weights: Sequence[PackedWeight],
    biases: Sequence[torch.Tensor | None],
    inputs: Rounded,
    output: Heads,
    accumulate: bool = False,
    heads: int = 1,
    head_stride: int = 0,
    lists: torch.Tensor | None = None,
) -> None:
    """`output` has `heads` for each token, whose matrices start `head_stride` rows apart.

    With `lists`, as the kernel describes them, the matrices are experts. Their bias has rows.
    """
    tokens, input_heads, _ = inputs.scales.shape
    sizes = tuple(weight.rows for weight in weights) if len(weights) > 1 else (output.size,)
    matrices = heads if lists is None else len(lists)
    terms = max(each.format.parts * (2 if each.format.minimum else 1) for each in weights)
    tile, warps = tile_for(cdiv(tokens * heads, matrices), terms)
    launch(
        triton_multiplies.multiply,
        (cdiv(tokens, tile.tokens), sum(cdiv(size, tile.rows) for size in sizes), matrices),
        *(tuple(map(_words, weights)), tuple(biases), sizes),
        *(inputs, output, lists, tokens, heads, heads // input_heads),
        *(head_stride // PANEL_ROWS, head_stride if lists is None else sizes[0], accumulate),
        tuple(map(layout_of, weights)),
        constants(tile),
        num_warps=warps,
    )


def decode_rows(weight: PackedWeight, ids: torch.Tensor, output: Heads) -> None:
    count = len(ids) * weight.groups
    launch(
        *(kernels.decode_rows, (cdiv(count, ITEMS),)),
        *(_words(weight), ids, weight.input_scale, weight.input_order, output),
        *(count, weight.rows, weight.groups, layout_of(weight), ITEMS),
    )


class Triton(Backend):
    name = "triton"

    def linear(self, weight: PackedWeight, inputs: torch.Tensor) -> torch.Tensor:
        output = inputs.new_empty(len(inputs), weight.rows)
        with made_current(inputs.device):
            rounded = round_rows(weight, plain(inputs.contiguous()), len(inputs))
            multiply([weight], [None], rounded, plain(output))
        return output

    def chosen_linear(
        self, weight: PackedWeight, rows: int, inputs: torch.Tensor, chosen: torch.Tensor
    ) -> torch.Tensor | None:
        if (count := len(inputs)) > _FEW_SLOTS:
            return None
        experts = chosen.clamp(0, (weight.rows - rows) // padded_rows(rows))
        slots, output = torch.arange(count, device=chosen.device), inputs.new_empty(1, count, rows)
        lists = torch.stack((experts, torch.ones_like(slots), slots), dim=1).int()
        with made_current(inputs.device):
            rounded = round_rows(weight, plain(inputs.contiguous()[None]), 1, count)
            multiply(
                [weight], [None], rounded, plain(output), False, count, padded_rows(rows), lists
            )
        return output[0]

    def rows(self, weight: PackedWeight, ids: torch.Tensor) -> torch.Tensor:
        output = torch.empty(len(ids), weight.columns, dtype=torch.float32, device=ids.device)
        with made_current(ids.device):
            decode_rows(weight, ids.contiguous(), plain(output))
        return output
