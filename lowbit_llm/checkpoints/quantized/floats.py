"""MXFP4, NVFP4, FP8 and bitsandbytes."""

import json

import torch

from ...formats import STORED_FORMATS
from ...formats.panels import Fields
from ...formats.rounded import RoundedMatrix
from ...kernels.memory import releaser
from ...nn.sources import ComputedSource, ExpertsSource, RoundedSource, rows_of
from ..bits import bit_fields
from .grouped import Layer, Settings, group_size


def _four_bit_floats(
    packed: torch.Tensor, scales: torch.Tensor, multiplier: float = 1.0
) -> torch.Tensor:
    """MXFP4 has an exponent byte for each 32 weights, and NVFP4 an 8-bit float for each 16."""
    is_mx = scales.dtype != torch.float8_e4m3fn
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
    return _four_bit_floats(packed, layer["weight_scale"], multiplier)


def read_fp8(layer: Layer, settings: Settings) -> torch.Tensor:
    weight = layer["weight"]
    scales = layer["weight_scale_inv"] if "weight_scale_inv" in layer else layer["weight_scale"]
    scales = 2 ** (scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    scales = scales.reshape(-1, 1) if scales.dim() < 2 else scales
    stated = settings.get("weight_block_size") or (None, None)
    sizes = [
        group_size(n, count, {"group_size": s})
        for n, count, s in zip(weight.shape, scales.shape, stated, strict=True)
    ]
    rows, columns = (torch.arange(n) // size for n, size in zip(weight.shape, sizes, strict=True))
    if (int(rows[-1]) + 1, int(columns[-1]) + 1) != scales.shape:
        raise ValueError("its scales do not match its weights")
    return ComputedSource.of(
        tuple(weight.shape),
        lambda: weight.float() * scales[rows][:, columns],
        "8-bit floats",
        "sym_int8",
        releaser(weight),
    )


def read_bitsandbytes(layer: Layer, settings: Settings) -> torch.Tensor:
    state = json.loads(
        bytes(next(t for name, t in layer.items() if "quant_state" in name).tolist())
    )
    layer = {name: tensor.flatten() for name, tensor in layer.items()}
    (rows, columns), size = state["shape"], state["blocksize"]
    data, table, scales = (
        layer["weight"].view(torch.uint8),
        layer["weight.quant_map"],
        layer["weight.absmax"],
    )
    if "weight.nested_absmax" in layer:
        outer = layer["weight.nested_absmax"][
            torch.arange(len(scales)) // state["nested_blocksize"]
        ]
        scales = layer["weight.nested_quant_map"][scales.int()] * outer + state["nested_offset"]
    if min(rows, columns, size) < 1 or (len(data), len(scales), len(table)) != (
        -(-rows * columns // 2),
        -(-rows * columns // size),
        16,
    ):
        raise ValueError(f"its codes and scales do not hold {rows} x {columns} weights")
    if state["quant_type"] != "nf4" or columns % 64 or size % 64:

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
