"""The layouts in which other libraries store a quantized layer in safetensors.

A reader takes a layer's tensors by their last names and returns its weight. Which reader applies
shows in those tensors, since a checkpoint may mix several.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from ..formats import STORED_FORMATS
from ..formats.panels import Fields
from ..formats.rounded import RoundedMatrix
from ..kernels.memory import releaser
from ..nn.sources import ComputedSource, ExpertsSource, RoundedSource, rows_of
from .bits import bit_fields, unpack_words
from .grouped import grouped_matrix

Layer = dict[str, torch.Tensor]
Settings = dict[str, Any]

METHODS = (
    "gptq",
    "awq",
    "auto-round",
    "compressed-tensors",
    "modelopt",
    "mxfp4",
    "bitsandbytes",
    "fp8",
)
_AWQ_ORDER = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])  # the nibble that holds each of eight rows


def _group_size(columns: int, groups: int, settings: Settings) -> int:
    stated = settings.get("group_size")
    fits = isinstance(stated, int) and stated > 0 and -(-columns // stated) == groups
    return stated if fits else -(-columns // groups)  # type: ignore[return-value]


def _gptq(layer: Layer, settings: Settings) -> torch.Tensor:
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
    groups = layer.get("g_idx", _group_size(columns, scales.shape[1], settings))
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


def _awq(layer: Layer, settings: Settings) -> torch.Tensor:
    if str(settings.get("version") or "gemm").lower() != "gemm":
        raise ValueError(f"its AWQ layout is {settings['version']}, and only GEMM can be read")

    def read(words: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return (words[:, rows // 8] >> 4 * _AWQ_ORDER[rows % 8].int() & 15).to(torch.uint8).T

    packed, scales = layer["qweight"], layer["scales"].T
    zeros = read(layer["qzeros"], torch.arange(len(scales)))
    size = _group_size(len(packed), scales.shape[1], settings)
    return grouped_matrix(
        lambda rows: read(packed, rows),
        len(packed),
        4,
        scales,
        zeros,
        size,
        releaser(*layer.values()),
    )


def _integers(layer: Layer, settings: Settings) -> torch.Tensor:
    """compressed-tensors: signed integers, in int8 or packed into words with half their range added."""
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
    groups = layer.get("weight_g_idx")
    size = _group_size(columns, scales.shape[1], settings)
    has_order = groups is not None and bool((groups >= 0).all())
    return grouped_matrix(
        read, columns, bits, scales, zeros, groups if has_order else size, releaser(*layer.values())
    )  # type: ignore[arg-type]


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


def _fp4(layer: Layer, settings: Settings) -> torch.Tensor:
    multiplier = float(layer.get("weight_scale_2", 1.0)) / float(
        layer.get("weight_global_scale", 1.0)
    )
    packed = layer["weight_packed"] if "weight_packed" in layer else layer["weight"]
    return _four_bit_floats(packed, layer["weight_scale"], multiplier)


def _fp8(layer: Layer, settings: Settings) -> torch.Tensor:
    weight = layer["weight"]
    scales = layer["weight_scale_inv"] if "weight_scale_inv" in layer else layer["weight_scale"]
    scales = 2 ** (scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    scales = scales.reshape(-1, 1) if scales.dim() < 2 else scales
    stated = settings.get("weight_block_size") or (None, None)
    sizes = [
        _group_size(n, count, {"group_size": s})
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


def _bitsandbytes(layer: Layer, settings: Settings) -> torch.Tensor:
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


def _reader_of(
    layer: Layer, settings: Settings
) -> Callable[[Layer, Settings], torch.Tensor] | None:
    if "qweight" in layer:
        return (
            _awq
            if "awq" in f"{settings['quant_method']} {settings.get('packing_format')}"
            else _gptq
        )
    if any("quant_state" in name for name in layer):
        return _bitsandbytes
    dtype = getattr(layer.get("weight_packed", layer.get("weight")), "dtype", torch.float32)
    if dtype.is_floating_point:
        return _fp8 if dtype.itemsize == 1 else None
    return _fp4 if dtype == torch.uint8 else _integers


def _mxfp4_experts(blocks: torch.Tensor, scales: torch.Tensor, is_gate_up: bool) -> torch.Tensor:
    """gpt-oss, whose rows of gate and up alternate."""
    matrices = [_four_bit_floats(b.flatten(1), s) for b, s in zip(blocks, scales, strict=True)]
    halves = torch.arange(blocks.shape[1]).view(-1, 2).T
    pieces = [
        [rows_of(matrix, rows) for rows in halves] if is_gate_up else [matrix]
        for matrix in matrices
    ]
    return ExpertsSource.of(pieces, True, is_gate_up)


def check_settings(settings: Settings, source: str) -> None:
    problem = None
    if settings.get("quant_method") not in METHODS:
        problem = f"is quantized with {settings.get('quant_method')}"
    elif (settings.get("transform_config") or {}).get("config_groups"):
        problem = "has rotations in its transform_config"
    elif (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        problem = "is stored sparse"
    elif settings.get("load_in_8bit"):
        problem = "is in bitsandbytes' 8-bit format"
    if problem:
        raise ValueError(
            f"{source} {problem}, which lowbit_llm does not read. Load the original float model."
        )


def read_quantized(
    tensors: dict[str, torch.Tensor], settings: Settings, source: str
) -> dict[str, torch.Tensor]:
    """The checkpoint's tensors, with each quantized layer's replaced by one `weight`."""
    layers: dict[str, Layer] = defaultdict(dict)
    for name, tensor in tensors.items():
        module = name.partition(".weight.")[0] if ".weight." in name else name.rpartition(".")[0]
        layers[module][name[len(module) :].lstrip(".")] = tensor
    state = {}
    for module, layer in layers.items():
        try:
            if read := _reader_of(layer, settings):
                if "pre_quant_scale" in layer:
                    raise ValueError("it scales its inputs in a way that is not supported")
                layer = {"weight": read(layer, settings)} | {
                    n: layer[n] for n in ("bias",) if n in layer
                }
            for stack in [
                name.removesuffix("_blocks") for name in layer if name.endswith("_blocks")
            ]:
                parts = layer.pop(f"{stack}_blocks"), layer.pop(f"{stack}_scales")
                layer[stack] = _mxfp4_experts(*parts, stack == "gate_up_proj")
        except (
            ValueError,
            LookupError,
            AttributeError,
            TypeError,
            RuntimeError,
            ArithmeticError,
        ) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"Cannot read {module} from {source}: {problem}. Download the model again, or load the original float model."
            ) from None
        # Scales for an 8-bit cache do not apply to ours.
        state |= {
            f"{module}.{n}".lstrip("."): t
            for n, t in layer.items()
            if n not in ("k_scale", "v_scale")
        }
    return state
