"""GGUF's block types, as codes and scales. Each reader takes uint8 [rows, blocks, bytes]."""

from collections.abc import Callable
from functools import partial

import gguf
import torch

from ...formats import STORED_FORMATS
from ...formats.panels import Fields
from ...formats.rounded import RoundedMatrix
from ...kernels.memory import releaser
from ...kernels.structs import GROUPS_PER_FACTOR
from ...nn.sources import ComputedSource, RoundedSource
from ..bits import bit_fields
from ..leftovers import UnsupportedError

# For each grid type: its format, and what is left over when levels and scales are whole numbers.
_GRID_FORMATS = {
    **dict.fromkeys(("IQ1_S", "IQ1_M"), ("iq1", 1 / 8)),
    **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S"), ("iq2", 1 / 8)),
    "IQ3_XXS": ("iq3_xxs", 1 / 2),
    "IQ3_S": ("iq3_s", 1.0),
}
# The K types subtract their minimums.
_SUBTRACTED = torch.tensor([1, -1], dtype=torch.float16, device="cpu")


def _halves(blocks: torch.Tensor, start: int, count: int) -> torch.Tensor:
    return (
        blocks[..., start : start + 2 * count]
        .clone(memory_format=torch.contiguous_format)
        .view(torch.float16)
    )


def _planes(data: torch.Tensor, bits: int, width: int) -> torch.Tensor:
    """In each run of `width` bytes, the lowest fields of all come first: [rows, weights]."""
    return bit_fields(data.unflatten(-1, (-1, width)), bits, dim=-2).flatten(1)


def _plain(blocks: torch.Tensor, halves: int, bits: int) -> Fields:
    """32 weights: a scale, perhaps a minimum, with five bits a word of top bits, and the codes."""
    scales = _halves(blocks, 0, halves)
    if bits == 8:
        return Fields(blocks[..., 2:].flatten(1) ^ 128, scales)
    codes = _planes(blocks[..., -16:], 4, 16)
    return Fields(
        codes | bit_fields(blocks[..., -20:-16], 1).flatten(1) << 4 if bits == 5 else codes, scales
    )


def _q2_k(blocks: torch.Tensor) -> Fields:
    """A byte holds the scale and the minimum of 16 weights."""
    scales = bit_fields(blocks[..., :16], 4).flatten(1, 2).view(torch.int8)
    return Fields(_planes(blocks[..., 16:80], 2, 32), scales, _halves(blocks, 80, 2) * _SUBTRACTED)


def _q3_k(blocks: torch.Tensor) -> Fields:
    codes = _planes(blocks[..., 32:96], 2, 32) | _planes(blocks[..., :32], 1, 32) << 2
    scales = _planes(blocks[..., 96:104], 4, 8) | _planes(blocks[..., 104:108], 2, 4) << 4
    return Fields(codes, scales.view(torch.int8)[..., None] - 32, _halves(blocks, 108, 1))


def _k(blocks: torch.Tensor, bits: int) -> Fields:
    """Q4_K and Q5_K: twelve bytes hold eight six-bit scales and as many minimums."""
    first, second, rest = blocks[..., 4:16].split(4, dim=-1)
    scales = torch.cat((first & 63, rest & 15 | first >> 6 << 4), dim=-1)
    minimums = torch.cat((second & 63, rest >> 4 | second >> 6 << 4), dim=-1)
    codes = _planes(blocks[..., -128:], 4, 32)
    if bits == 5:
        codes |= _planes(blocks[..., 16:48], 1, 32) << 4
    factors = _halves(blocks, 0, 2) * _SUBTRACTED
    return Fields(
        codes, torch.stack((scales, minimums), dim=-1).flatten(1, 2).view(torch.int8), factors
    )


def _q6_k(blocks: torch.Tensor) -> Fields:
    codes = _planes(blocks[..., :128], 4, 64) | _planes(blocks[..., 128:192], 2, 32) << 4
    return Fields(
        codes, blocks[..., 192:208].flatten(1).view(torch.int8)[..., None], _halves(blocks, 208, 1)
    )


def _sub_scales_and_factors(blocks: torch.Tensor, kind: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Of a grid type. A stored sub-scale s stands for 2s + 1."""
    if kind == "IQ1_M":
        # Each of four words has four 3-bit sub-scales, and on top a nibble of the factor.
        words = _halves(blocks, 48, 4).view(torch.int16)
        fields = torch.stack([words >> shift & 7 for shift in (0, 3, 6, 9)], dim=-1).flatten(2)
        nibbles = blocks[..., 49::2] >> 4
        return fields, _halves(nibbles[..., ::2] | nibbles[..., 1::2] << 4, 0, 1)
    if kind == "IQ1_S":
        fields = blocks[..., 35::2] >> 4 & 7
    elif kind.endswith("XXS"):
        fields = (blocks[..., 9::8] if kind == "IQ2_XXS" else blocks[..., 69::4]) >> 4
    else:
        fields = bit_fields(blocks[..., -4 if kind == "IQ3_S" else -8 :], 4)
    return fields, _halves(blocks, 0, 1)


def _grid(blocks: torch.Tensor, kind: str) -> Fields:
    """Four or eight weights are an entry of a grid. The gguf package looks the entries up."""
    name, multiplier = _GRID_FORMATS[kind]
    format, (stored, factors) = STORED_FORMATS[name], _sub_scales_and_factors(blocks, kind)
    scales = (2 * stored.flatten(2) + 1).to(torch.int8)
    scales = scales.repeat_interleave(GROUPS_PER_FACTOR * format.parts // scales.shape[2], dim=2)
    values = gguf.quants.dequantize(blocks.flatten(1).numpy(), gguf.GGMLQuantizationType[kind])
    steps = (scales * factors.float() * multiplier)[..., None]
    # With a factor of zero this is NaN, and any code will do.
    found = (torch.from_numpy(values).view(*scales.shape, -1) / steps).flatten(1)
    levels, codes = torch.tensor(format.levels, dtype=torch.float32).sort()
    codes = codes.to(torch.uint8)[torch.bucketize(found, (levels[1:] + levels[:-1]) / 2)]
    return Fields(codes, scales.flatten(1)[..., None], factors)


def _iq4_xs(blocks: torch.Tensor) -> Fields:
    scales = (
        bit_fields(blocks[..., 4:8], 4).flatten(1) | bit_fields(blocks[..., 2:4], 2).flatten(1) << 4
    )
    return Fields(
        _planes(blocks[..., 8:], 4, 16),
        scales.view(torch.int8)[..., None] - 32,
        _halves(blocks, 0, 1),
    )


def _mxfp4(blocks: torch.Tensor) -> Fields:
    return Fields(_planes(blocks[..., 1:], 4, 16), (blocks[..., :1] ^ 128).view(torch.int8))


# By the name of the type. Except for grids, that is the format's name in upper case.
_READERS: dict[str, Callable[[torch.Tensor], Fields]] = {
    "Q4_0": partial(_plain, halves=1, bits=4),
    "Q4_1": partial(_plain, halves=2, bits=4),
    "Q5_0": partial(_plain, halves=1, bits=5),
    "Q5_1": partial(_plain, halves=2, bits=5),
    "Q8_0": partial(_plain, halves=1, bits=8),
    "IQ4_NL": partial(_plain, halves=1, bits=4),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": partial(_k, bits=4),
    "Q5_K": partial(_k, bits=5),
    "Q6_K": _q6_k,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    **{kind: partial(_grid, kind=kind) for kind in _GRID_FORMATS},
}


def data_of(tensor: gguf.ReaderTensor) -> torch.Tensor:
    """A view of the file: floats, or uint8 with the bytes of a row's blocks last."""
    data = torch.from_numpy(tensor.data)
    if tensor.tensor_type == gguf.GGMLQuantizationType.BF16:
        data = data.view(torch.bfloat16)
    if data.dtype not in (torch.uint8, torch.float32, torch.float16, torch.bfloat16):
        raise UnsupportedError(f"its tensor {tensor.name} has GGUF type {tensor.tensor_type.name}")
    return data


def matrix_of(data: torch.Tensor, kind: gguf.GGMLQuantizationType, name: str) -> torch.Tensor:
    """A source for the blocks of a matrix, given as uint8 [rows, bytes]."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    rows, columns = len(data), data.shape[1] // size * weights
    if read := _READERS.get(kind.name):
        format_name, multiplier = _GRID_FORMATS.get(kind.name, (kind.name.lower(), 1.0))
        blocks = data.unflatten(1, (-1, size))
        matrix = RoundedMatrix(
            STORED_FORMATS[format_name],
            rows,
            columns,
            lambda wanted: read(blocks.index_select(0, wanted)),
            multiplier,
            release=releaser(data),
        )
        return RoundedSource.of(matrix)
    try:
        gguf.quants.dequantize(data[:1].numpy(), kind)
    except NotImplementedError:
        raise UnsupportedError(f"its tensor {name} has GGUF type {kind.name}") from None

    def values() -> torch.Tensor:
        return torch.from_numpy(gguf.quants.dequantize(data.numpy(), kind))

    return ComputedSource.of(
        (rows, columns), values, f"GGUF type {kind.name}", "int6", releaser(data)
    )
