"""MXFP4, NVFP4, FP8 and bitsandbytes."""

import json

import torch

from ...formats import STORED_FORMATS
from ...formats.panels import Fields
from ...formats.rounded import RoundedMatrix
from ...kernels.memory import releaser
from ...nn.sources import ComputedSource, ExpertsSource, RoundedSource, rows_of
from ..bits import bit_fields
from ..leftovers import UnsupportedError, refuse_settings
from .grouped import Layer, block_of_row, group_size
from .settings import Settings

_BITSANDBYTES_STATE = (
    *("quant_type", "shape", "dtype", "blocksize"),
    *("nested_dtype", "nested_blocksize", "nested_offset"),
)


def _four_bit_floats(
    packed: torch.Tensor, scales: torch.Tensor, multiplier: float = 1.0
) -> torch.Tensor:
    """MXFP4 has an exponent byte for each 32 weights, and NVFP4 an 8-bit float for each 16."""
    is_mx = scales.dtype != torch.float8_e4m3fn
    if is_mx and scales.dtype not in (torch.uint8, torch.float8_e8m0fnu):
        raise UnsupportedError(f"it has 4-bit floats with scales in {scales.dtype}")
    rows, columns = len(packed), 2 * packed.shape[1]
    if (
        packed.dtype != torch.uint8
        or scales.shape != (rows, columns // (32 if is_mx else 16))
        or columns % 16
    ):
        raise ValueError("its scales do not match its codes")

    def read(wanted: torch.Tensor) -> Fields:
        own = scales.view(torch.uint8)[wanted]
        entries = (own ^ 128).view(torch.int8) if is_mx else own.view(scales.dtype).half()
        return Fields(bit_fields(packed[wanted], 4).flatten(1), entries[..., None])

    # Our levels are doubled. MXFP4's exponents allow for that already.
    format, multiplier = (
        STORED_FORMATS["mxfp4" if is_mx else "nvfp4"],
        multiplier if is_mx else multiplier / 2,
    )
    return RoundedSource.of(
        RoundedMatrix(format, rows, columns, read, multiplier, release=releaser(packed, scales))
    )


def read_fp4(layer: Layer, settings: Settings) -> torch.Tensor:
    multiplier = float(layer.get("weight_scale_2", 1.0)) / float(
        layer.get("weight_global_scale", 1.0)
    )
    packed = layer["weight_packed"] if "weight_packed" in layer else layer["weight"]
    return _four_bit_floats(packed.view(torch.uint8), layer["weight_scale"], multiplier)


def read_fp8(layer: Layer, settings: Settings) -> torch.Tensor:
    weight = layer["weight"]
    scales = layer["weight_scale_inv"] if "weight_scale_inv" in layer else layer["weight_scale"]
    scales = 2 ** (scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    if scales.dim() < 2:  # one for each output, which is a column in a transposed stack
        is_by_column = len(weight) != scales.numel() == weight.shape[1]
        scales = scales.reshape((1, -1) if is_by_column else (-1, 1))
    elif scales.dim() == 4:  # ModelOpt's [blocks, 1, blocks, 1]
        scales = scales.squeeze((1, 3))
    (row_count, column_count), (row_blocks, column_blocks) = weight.shape, scales.shape
    rows = block_of_row(row_count, row_blocks, settings)
    columns = torch.arange(column_count) // group_size(column_count, column_blocks, settings)
    return ComputedSource.of(
        tuple(weight.shape),
        lambda: weight.float() * scales[rows][:, columns],
        "8-bit floats",
        "sym_int8",
        releaser(weight),
    )


def read_bitsandbytes(layer: Layer, settings: Settings) -> torch.Tensor:
    state = json.loads(bytes(layer[next(n for n in layer if "quant_state" in n)].tolist()))
    refuse_settings({name: state[name] for name in state if name not in _BITSANDBYTES_STATE})
    (rows, columns), size = state["shape"], state["blocksize"]
    data = layer["weight"].flatten().view(torch.uint8)
    table, scales = layer["weight.quant_map"].flatten(), layer["weight.absmax"].flatten()
    if "nested_blocksize" in state or not scales.is_floating_point():
        blocks = torch.arange(len(scales)) // state["nested_blocksize"]
        outer = layer["weight.nested_absmax"].flatten()[blocks]
        inner = layer["weight.nested_quant_map"].flatten()[scales.int()]
        scales = inner * outer + state["nested_offset"]
    if min(rows, columns, size) < 1 or (len(data), len(scales), len(table)) != (
        -(-rows * columns // 2),
        -(-rows * columns // size),
        16,
    ):
        raise ValueError(f"its codes and scales do not hold {rows} x {columns} weights")
    levels = torch.tensor(STORED_FORMATS["nf4.f32"].levels) / 127
    if not (table - levels).abs().max() < 1 / 127 or columns % 64 or size % 64:

        def values() -> torch.Tensor:
            codes = bit_fields(data, 4).flip(-1).flatten()[: rows * columns]
            return (table[codes.int()] * scales[torch.arange(len(codes)) // size]).view(
                rows, columns
            )

        return ComputedSource.of(
            (rows, columns),
            values,
            f"bitsandbytes {state['quant_type']} blocks",
            "sym_int8",
            releaser(data),
        )

    def read(wanted: torch.Tensor) -> Fields:
        blocks = (wanted[:, None] * columns + torch.arange(0, columns, 64)) // size
        return Fields(
            bit_fields(data.view(rows, -1)[wanted], 4).flip(-1).flatten(1),
            scales[blocks][..., None],
        )

    notice = "NormalFloat levels are rounded to 127ths, by at most 0.4% of a block's largest weight"
    return RoundedSource.of(
        RoundedMatrix(
            STORED_FORMATS["nf4.f32"], rows, columns, read, 1 / 127, None, releaser(data), notice
        )
    )


def read_mxfp4_experts(
    blocks: torch.Tensor, scales: torch.Tensor, is_gate_up: bool
) -> torch.Tensor:
    """gpt-oss, whose rows of gate and up alternate."""
    matrices = [_four_bit_floats(b.flatten(1), s) for b, s in zip(blocks, scales, strict=True)]
    halves = torch.arange(blocks.shape[1]).view(-1, 2).T
    pieces = [
        [rows_of(matrix, rows) for rows in halves] if is_gate_up else [matrix]
        for matrix in matrices
    ]
    return ExpertsSource.of(pieces, True, is_gate_up)
