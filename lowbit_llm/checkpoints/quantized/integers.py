"""GPTQ, AWQ and compressed-tensors."""

import torch

from ...kernels.memory import releaser
from ..bits import unpack_words
from ..leftovers import UnsupportedError
from .grouped import Layer, block_of_row, group_size, grouped_matrix
from .settings import Settings, schemes, stated

_AWQ_ORDER = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])  # the nibble that holds each of eight rows


def read_gptq(layer: Layer, settings: Settings) -> torch.Tensor:
    packed, scales = layer["qweight"], layer["scales"].T
    bits = 8 * layer["qzeros"][0].nbytes // len(scales)
    zeros = unpack_words(layer["qzeros"], bits).T.int()
    layout = (
        settings.get("checkpoint_format")
        or settings.get("packing_format")
        or settings.get("format")
    )
    if layout in (None, "gptq", "auto_round:gptq", "auto_round:auto_gptq"):
        zeros = (zeros + 1) % 2**bits
    elif layout not in ("gptq_v2", "auto_round", "auto_round:gptqmodel"):
        raise UnsupportedError(f"its layout is {layout!r}")
    groups: torch.Tensor | int
    if "g_idx" in layer:
        groups, columns = layer["g_idx"], len(layer["g_idx"])
    elif settings.get("desc_act") and not settings.get("static_groups") and scales.shape[1] > 1:
        raise ValueError("it lacks the g_idx that desc_act calls for")
    else:
        columns = 8 * packed[:, 0].nbytes // bits
        groups = group_size(columns, scales.shape[1], settings)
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
    def read(words: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return (words[:, rows // 8] >> 4 * _AWQ_ORDER[rows % 8].int() & 15).to(torch.uint8).T

    packed, scales = layer["qweight"], layer["scales"].T
    if (bits := 8 * packed[0].nbytes / len(scales)) != 4 or packed.dtype != torch.int32:
        raise UnsupportedError(f"it has AWQ codes of {bits:g} bits in {packed.dtype}")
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
    widths = (*stated(settings, "num_bits"), 4, 8, 2) if is_packed else ()
    bits = next(
        (b for b in widths if packed.shape[1] == -(-columns * b // 32)), 8 * (not is_packed)
    )
    if len(packed) != rows or not bits or (not is_packed and packed.shape[1] != columns):
        raise ValueError(f"its codes do not hold {rows} x {columns} weights of the stated bits")
    if packed.dtype not in (torch.int8, torch.int32):
        raise UnsupportedError(f"its codes are stored in {packed.dtype}")

    def read(wanted: torch.Tensor) -> torch.Tensor:
        return (
            unpack_words(packed[wanted], bits)
            if is_packed
            else packed[wanted].view(torch.uint8) ^ 128
        )

    scales = layer["weight_scale"]
    scales = scales.reshape(-1, 1) if scales.dim() < 2 else scales
    zeros: torch.Tensor | int = 2 ** (bits - 1)
    blocks = block_of_row(rows, len(scales), settings)
    if (stored := layer.get("weight_zero_point")) is not None:
        is_word = stored.dtype == torch.int32 and stored.numel() != scales.numel()
        zeros = (
            unpack_words(stored.T, bits).T[: len(scales)]
            if is_word
            else (stored.int() + zeros).reshape(scales.shape)
        )[blocks]
    elif all(scheme.get("symmetric") is False for scheme in schemes(settings)):
        raise ValueError("it lacks the weight_zero_point that symmetric=False calls for")
    groups: torch.Tensor | int
    if "weight_g_idx" in layer and (layer["weight_g_idx"] >= 0).all():  # -1 marks it unused
        groups = layer["weight_g_idx"]
    elif all(scheme.get("actorder") in (True, "group", "dynamic") for scheme in schemes(settings)):
        raise ValueError("it lacks the weight_g_idx that its actorder calls for")
    else:
        groups = group_size(columns, scales.shape[1], settings)
    scales = scales if len(scales) == rows else scales[blocks]
    return grouped_matrix(read, columns, bits, scales, zeros, groups, releaser(*layer.values()))
