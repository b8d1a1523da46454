"""Launches the Triton kernels. Nothing here waits for the device, so a CUDA graph can hold it."""

import struct
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from triton import cdiv

from ..formats import Format, PackedWeight
from ..formats.table import NARROW_BOUND
from ..kernels.experts import padded_rows
from . import triton_kernels as kernels
from .backend import Backend, once_per_weight

_FEW_TOKENS, _FEW_SLOTS = 4, 256
_ITEMS = 32  # groups per program, where each is handled by itself


@cache
def layout_of(format: Format) -> kernels.Layout:
    first, bound = format.levels[0], format.level_bound
    is_table = format.levels != tuple(range(first, first + len(format.levels)))
    table = struct.unpack("<4i", struct.pack("16b", *(format.levels * 2)[:16]))
    return kernels.Layout(
        *(format.bits, format.parts, int(format.scale_type), int(format.minimum)),
        format.rotated,
        *(format.header_bytes, format.block_bytes, format.factor_bytes),
        format.headroom,
        32767 // bound - 17 if bound <= NARROW_BOUND else 0,
        is_table,
        first,
        *table,
    )


@once_per_weight
def _arguments(weight: PackedWeight) -> tuple[torch.Tensor, int, kernels.Layout]:
    return weight.panels, weight.format.panel_bytes(weight.groups), layout_of(weight.format)


def _current(tensor: torch.Tensor) -> Any:
    """Triton launches on the current device, whatever the tensors'."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


def _rounded(weight: PackedWeight, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    count = len(inputs) * weight.groups
    integers, scales = inputs.new_empty(count, 64, dtype=torch.int8), inputs.new_empty(count)
    kernels.round_inputs[(cdiv(count, _ITEMS),)](
        *(inputs.contiguous(), weight.input_scale, weight.input_order, integers, scales),
        *(count, weight.groups, weight.columns, layout_of(weight.format), _ITEMS),
    )
    return integers, scales


def _token_by_token(
    weight: PackedWeight, rows: int, inputs: torch.Tensor, chosen: torch.Tensor | None
) -> torch.Tensor:
    panels, panel_bytes, layout = _arguments(weight)
    output = inputs.new_empty(len(inputs), rows)
    with _current(inputs):
        kernels.multiply_one[cdiv(rows, 16), len(inputs)](
            *(panels, *_rounded(weight, inputs), chosen, output),
            *(rows, padded_rows(rows), weight.groups, panel_bytes, layout, 8),
        )
    return output


class Triton(Backend):
    name = "triton"

    def linear(self, weight: PackedWeight, inputs: torch.Tensor) -> torch.Tensor:
        tokens, rows = len(inputs), weight.rows
        if tokens <= _FEW_TOKENS:
            return _token_by_token(weight, rows, inputs, None)
        panels, panel_bytes, layout = _arguments(weight)
        output, tile = inputs.new_empty(tokens, rows), 32 if tokens <= 32 else 128
        with _current(inputs):
            kernels.multiply_many[cdiv(tokens, tile), cdiv(rows, 64)](
                *(panels, *_rounded(weight, inputs), output),
                *(tokens, rows, weight.groups, panel_bytes, layout, tile, 64),
                num_warps=8 if tile == 128 else 4,
            )
        return output

    def chosen_linear(
        self, weight: PackedWeight, rows: int, inputs: torch.Tensor, chosen: torch.Tensor
    ) -> torch.Tensor | None:
        if len(inputs) > _FEW_SLOTS:
            return None
        last = (weight.rows - rows) // padded_rows(rows)
        return _token_by_token(weight, rows, inputs, chosen.clamp(0, last))

    def rows(self, weight: PackedWeight, ids: torch.Tensor) -> torch.Tensor:
        panels, panel_bytes, layout = _arguments(weight)
        output = torch.empty(len(ids), weight.columns, dtype=torch.float32, device=ids.device)
        count = len(ids) * weight.groups
        with _current(ids):
            kernels.decode_rows[(cdiv(count, _ITEMS),)](
                *(panels, ids.contiguous(), weight.input_scale, weight.input_order, output),
                *(count, weight.rows, weight.groups, weight.columns, panel_bytes, layout, _ITEMS),
            )
        return output
