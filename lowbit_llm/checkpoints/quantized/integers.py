"""GPTQ, AWQ and compressed-tensors."""

import torch

from ...kernels.memory import releaser
from ..bits import unpack_words
from .grouped import Layer, Settings, group_size, grouped_matrix

_AWQ_ORDER = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])  # the nibble that holds each of eight rows


def read_gptq(layer: Layer, settings: Settings) -> torch.Tensor:
    packed, scales = layer["qweight"], layer["scales"].T
    bits = 32 * layer["qzeros"].shape[1] // len(scales)
    zeros = unpack_words(layer["qzeros"], bits).T.int()
    layout = (
        settings.get("checkpoint_format")
        or settings.get("packing_format")
        or settings.get("format")
    )
    if layout in (None, "gptq", "auto_round:auto_gptq"):
        zeros = (zeros + 1) % 2**bits
    elif layout not in ("gptq_v2", "auto_round", "auto_round:gptqmodel"):
        raise ValueError(f"its layout, {layout!r}, is not one that can be read")
    columns = len(layer["g_idx"]) if "g_idx" in layer else len(packed) * 32 // bits
    groups = layer.get("g_idx", group_size(columns, scales.shape[1], settings))
    if packed.shape[1] != len(scales):
        raise ValueError("its codes and scales differ in rows")
    return grouped_matrix(
        lambda rows: unpack_words(packed[:, rows].T, bits),
        columns,
        bits,
        scales,
        zeros,
        groups,
        releaser(*layer.values()),
    )


def read_awq(layer: Layer, settings: Settings) -> torch.Tensor:
    if str(settings.get("version") or "gemm").lower() != "gemm":
        raise ValueError(f"its AWQ layout is {settings['version']}, and only GEMM can be read")

    def read(words: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return (words[:, rows // 8] >> 4 * _AWQ_ORDER[rows % 8].int() & 15).to(torch.uint8).T

    packed, scales = layer["qweight"], layer["scales"].T
    zeros = read(layer["qzeros"], torch.arange(len(scales)))
    size = group_size(len(packed), scales.shape[1], settings)
    return grouped_matrix(
        lambda rows: read(packed, rows),
        len(packed),
        4,
        scales,
        zeros,
        size,
        releaser(*layer.values()),
    )


def read_integers(layer: Layer, settings: Settings) -> torch.Tensor:
    """compressed-tensors: signed integers in int8, or in words with half their range added."""
    packed = layer["weight_packed"] if "weight_packed" in layer else layer["weight"]
    rows, columns = (
        layer["weight_shape"].long().tolist() if "weight_packed" in layer else packed.shape
    )
    is_packed = packed.dtype == torch.int32
    bits = (
        next((b for b in (4, 8, 2) if packed.shape[1] == -(-columns * b // 32)), 0)
        if is_packed
        else 8
    )
    if len(packed) != rows or not bits:
        raise ValueError(f"its codes do not hold {rows} x {columns} weights of 2, 4 or 8 bits")

    def read(wanted: torch.Tensor) -> torch.Tensor:
        return (
            unpack_words(packed[wanted], bits)
            if is_packed
            else packed[wanted].view(torch.uint8) ^ 128
        )

    scales = layer["weight_scale"]
    scales = scales.reshape(1, 1).expand(rows, 1) if scales.numel() == 1 else scales
    zeros: torch.Tensor | int = 2 ** (bits - 1)
    if (stored := layer.get("weight_zero_point")) is not None:
        is_word = stored.dtype == torch.int32 and len(stored) != rows
        zeros = (
            unpack_words(stored.T, bits).T[:rows]
            if is_word
            else (stored.int() + zeros).expand_as(scales)
        )
    groups: torch.Tensor | int = group_size(columns, scales.shape[1], settings)
    if "weight_g_idx" in layer and (layer["weight_g_idx"] >= 0).all():  # -1 marks it unused
        groups = layer["weight_g_idx"]
    return grouped_matrix(read, columns, bits, scales, zeros, groups, releaser(*layer.values()))
