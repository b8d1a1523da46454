"""GGUF's block types, as codes and scales. Each reader takes uint8 [rows, blocks, bytes]."""

from collections.abc import Callable
from functools import partial

import gguf
import torch

from ...formats import STORED_FORMATS
from ...formats.panels import Fields
from ...formats.rounded import RoundedMatrix
from ...kernels.memory import releaser
from ...nn.sources import ComputedSource, RoundedSource
from ..bits import bit_fields
from ..leftovers import UnsupportedError

# What is left over when levels and scales are whole numbers.
_MULTIPLIERS = {"IQ3_XXS": 0.5}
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


def _iq3(blocks: torch.Tensor, kind: str) -> Fields:
    """Four weights are an entry of a grid, with signs. The gguf package looks the entries up."""
    unscaled = blocks.clone(memory_format=torch.contiguous_format)
    if kind == "IQ3_S":
        nibbles = bit_fields(blocks[..., -4:], 4)
        unscaled[..., -4:] = 0
    else:
        nibbles = blocks[..., 69::4] >> 4
        unscaled[..., 69::4] &= 15
    unscaled[..., :2].view(torch.float16).fill_(1 / _MULTIPLIERS.get(kind, 1))
    found = gguf.quants.dequantize(unscaled.flatten(1).numpy(), gguf.GGMLQuantizationType[kind])
    levels, codes = torch.tensor(STORED_FORMATS[kind.lower()].levels, dtype=torch.float32).sort()
    codes = codes.to(torch.uint8)[torch.bucketize(torch.from_numpy(found), levels)]
    scales = (1 + 2 * nibbles).flatten(1).view(torch.int8)[..., None]
    return Fields(codes, scales, _halves(blocks, 0, 1))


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


# By the name of the type, which in lower case is that of the format.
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
    "IQ3_XXS": partial(_iq3, kind="IQ3_XXS"),
    "IQ3_S": partial(_iq3, kind="IQ3_S"),
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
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
        blocks, format = data.unflatten(1, (-1, size)), STORED_FORMATS[kind.name.lower()]
        matrix = RoundedMatrix(
            format,
            rows,
            columns,
            lambda wanted: read(blocks.index_select(0, wanted)),
            _MULTIPLIERS.get(kind.name, 1.0),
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
