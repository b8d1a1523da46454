"""Launches the kernels on packed weights. Nothing waits for the device, so a graph can hold it."""

import struct
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from triton import cdiv

from ..formats import Format, PackedWeight
from ..formats.table import NARROW_BOUND
from ..kernels.experts import padded_rows
from ..kernels.structs import GROUP_SIZE, PANEL_ROWS
from . import triton_kernels as kernels
from .backend import Backend, once_per_weight
from .triton_kernels import Heads

_FEW_TOKENS, _FEW_SLOTS = 32, 256
_ITEMS = 16  # groups per program, where each is handled by itself
# A few tokens wait for memory, so their tiles are many, and fetch far ahead.
SMALL_TILE = {"TOKENS": 16, "ROWS": 16, "STAGES": 6, "num_warps": 2}
LARGE_TILE = {"TOKENS": 64, "ROWS": 128, "STAGES": 3, "num_warps": 8}


def launch(kernel: Any, grid: tuple[int, ...], /, *arguments: Any, **options: Any) -> None:
    kernel[grid](*arguments, **options, enable_fp_fusion=False)


def made_current(device: torch.device) -> Any:
    """Triton launches on the current device, whatever the tensors'."""
    return getattr(torch.get_device_module(device), "device", nullcontext)(device)


def compiles_to_ptx() -> bool:
    if not isinstance(kernels.multiply, triton.JITFunction):  # the interpreter runs it
        return False
    return bool(triton.runtime.driver.active.get_current_target().backend == "cuda")


@cache
def _layout_of(format: Format, permutes_bytes: bool) -> kernels.Layout:
    first, bound = format.levels[0], format.level_bound
    return kernels.Layout(
        *(format.bits, format.parts, int(format.scale_type), int(format.minimum)),
        format.rotated,
        *(format.header_bytes, format.block_bytes, format.factor_bytes),
        format.headroom,
        32767 // bound - 17 if bound <= NARROW_BOUND else 0,
        format.levels != tuple(range(first, first + len(format.levels))),
        permutes_bytes,
        *struct.unpack("<i", bytes([128 + first] * 4)),
        *struct.unpack("<4i", struct.pack("16b", *(format.levels * 4)[:16])),
    )


@once_per_weight
def _arguments(weight: PackedWeight) -> tuple[torch.Tensor, int, kernels.Layout]:
    """The panels as words, the words of each, and the format."""
    panels = weight.panels.view(torch.int32)
    return panels, panels.shape[1], _layout_of(weight.format, compiles_to_ptx())


def plain(rows: torch.Tensor) -> Heads:
    """Of a dense tensor [tokens, size] or [tokens, heads, size]."""
    return Heads(
        rows, rows.numel() // len(rows), rows.shape[-1], 1, rows.shape[-1] * (rows.dim() == 3)
    )


class Rounded(NamedTuple):
    integers: torch.Tensor  # [tokens, heads, groups, 64]
    scales: torch.Tensor  # [tokens, heads, groups]


def round_rows(weight: PackedWeight, inputs: Heads, tokens: int, heads: int = 1) -> Rounded:
    scales = inputs.start.new_empty(tokens, heads, weight.groups)
    integers = scales.new_empty(*scales.shape, GROUP_SIZE, dtype=torch.int8)
    launch(
        *(kernels.round_inputs, (cdiv(scales.numel(), _ITEMS),)),
        *(inputs, weight.input_scale, weight.input_order, integers, scales),
        *(scales.numel(), heads, weight.groups, _arguments(weight)[2], _ITEMS),
    )
    return Rounded(integers, scales)


def multiply(
    weight: PackedWeight,
    inputs: Rounded,
    output: Heads,
    bias: torch.Tensor | None = None,
    accumulate: bool = False,
    heads: int = 1,
    head_stride: int = 0,
    lists: torch.Tensor | None = None,
) -> None:
    """`output` has `heads` for each token, whose matrices start `head_stride` rows apart.

    With `lists`, as the kernel describes them, the matrices are experts. Their `bias` has rows.
    """
    (panels, panel_words, layout), (tokens, input_heads, _) = (
        _arguments(weight),
        inputs.scales.shape,
    )
    matrices = heads if lists is None else len(lists)
    tile = SMALL_TILE if tokens * heads <= _FEW_TOKENS * matrices else LARGE_TILE
    grid = cdiv(tokens, tile["TOKENS"]), cdiv(output.size, tile["ROWS"]), matrices
    launch(
        *(kernels.multiply, grid, panels, *inputs, bias, lists, output),
        *(tokens, heads, heads // input_heads),
        *(head_stride // PANEL_ROWS, head_stride if lists is None else output.size),
        *(weight.groups, panel_words, layout, accumulate),
        **tile,
    )


def decode_rows(weight: PackedWeight, ids: torch.Tensor, output: Heads) -> None:
    (panels, panel_words, layout), count = _arguments(weight), len(ids) * weight.groups
    launch(
        *(kernels.decode_rows, (cdiv(count, _ITEMS),)),
        *(panels, ids, weight.input_scale, weight.input_order, output),
        *(count, weight.rows, weight.groups, panel_words, layout, _ITEMS),
    )


class Triton(Backend):
    name = "triton"

    def linear(self, weight: PackedWeight, inputs: torch.Tensor) -> torch.Tensor:
        output = inputs.new_empty(len(inputs), weight.rows)
        with made_current(inputs.device):
            multiply(
                weight, round_rows(weight, plain(inputs.contiguous()), len(inputs)), plain(output)
            )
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
            multiply(weight, rounded, plain(output), None, False, count, padded_rows(rows), lists)
        return output[0]

    def rows(self, weight: PackedWeight, ids: torch.Tensor) -> torch.Tensor:
        output = torch.empty(len(ids), weight.columns, dtype=torch.float32, device=ids.device)
        with made_current(ids.device):
            decode_rows(weight, ids.contiguous(), plain(output))
        return output
