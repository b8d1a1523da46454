"""Folders that BigDL-LLM or ipex-llm saved. Their weights are flat bytes without a shape."""

import re
from dataclasses import replace
from typing import Any

import torch

from ..formats import STORED_FORMATS
from ..formats.panels import Fields
from ..formats.rounded import RoundedMatrix
from ..kernels.memory import releaser
from ..kernels.structs import GROUP_SIZE
from ..nn.sources import RoundedSource, rows_of, stacked_rows
from .bits import bit_fields
from .leftovers import unsupported

FORMAT_KEY = "bigdl_transformers_low_bit"
# A block has its scale, perhaps its minimum, and then the codes of 64 weights.
_FORMATS = {
    "sym_int4": "sym_int4",
    "woq_int4": "sym_int4",
    "asym_int4": "asym_int4",
    "sym_int8": "sym_int8.f32",
}
_DOWN_PROJECTION = re.compile(r"\.(down_proj|dense_4h_to_h|w2)\.weight$")
_MLP_PADDING = 256  # Qwen2's MLP gets zeros up to a multiple of this width

State = dict[str, torch.Tensor]
Shapes = dict[str, torch.Size]


def _matrix(data: torch.Tensor, name: str, rows: int = -1, columns: int = -1) -> RoundedMatrix:
    """One of `rows` and `columns` is given. Raises RuntimeError if the bytes do not fit it."""
    format = STORED_FORMATS[_FORMATS[name]]
    block_bytes, header = format.block_bytes // 16, format.header_bytes // 16
    blocks = data.view(rows, -1 if columns < 0 else -(-columns // GROUP_SIZE), block_bytes)
    columns = blocks.shape[1] * GROUP_SIZE if columns < 0 else columns

    def read(wanted: torch.Tensor) -> Fields:
        own = blocks[wanted]
        codes = (
            own[..., header:] ^ 128
            if format.bits == 8
            else bit_fields(own[..., header:], 4, dim=-2)
        )
        scales = (
            own[..., :header]
            .clone(memory_format=torch.contiguous_format)
            .view(torch.float32 if format.bits == 8 else torch.float16)
        )
        return Fields(codes.flatten(1)[:, :columns], scales)

    return RoundedMatrix(format, len(blocks), columns, read, release=releaser(data))


def _first_columns(weight: torch.Tensor, count: int) -> torch.Tensor:
    if not isinstance(weight, RoundedSource):
        return weight[:, :count]
    whole = weight.matrix

    def read(rows: torch.Tensor) -> Fields:
        fields = whole.read(rows)
        return Fields(fields.codes[:, :count], fields.scales[:, : -(-count // GROUP_SIZE)])

    return RoundedSource.of(replace(whole, columns=count, read=read))


def _without_padding(weight: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    rows, columns = shape
    if weight.shape == (rows + -rows % _MLP_PADDING, columns) != shape:
        return rows_of(weight, torch.arange(rows))
    if weight.shape == (rows, columns + -columns % _MLP_PADDING) != shape:
        return _first_columns(weight, columns)
    return weight


def _known_side(name: str, shapes: Shapes, hidden_size: int) -> dict[str, int]:
    """The side that is never padded. Merged and renamed layers take or give the hidden state."""
    names = name, name.replace("qkv_proj", "q_proj")
    rows, columns = next((shapes[n] for n in names if n in shapes), (hidden_size, hidden_size))
    return {"rows": rows} if _DOWN_PROJECTION.search(name) else {"columns": columns}


def _regroup(state: State, shapes: Shapes) -> None:
    """Undoes the merging of queries, keys and values, and the splitting of gate from up."""
    for name in [name for name in state if name not in shapes]:
        apart = [name.replace(".qkv_proj.", f".{letter}_proj.") for letter in "qkv"]
        merged, up = (name.replace(".gate_proj.", f".{x}_proj.") for x in ("gate_up", "up"))
        if all(each in shapes and each not in state for each in apart):
            whole, sizes = state.pop(name), [shapes[each][0] for each in apart]
            pieces = torch.arange(len(whole)).split([*sizes[:2], len(whole) - sum(sizes[:2])])
            state |= {n: rows_of(whole, rows) for n, rows in zip(apart, pieces, strict=True)}
        elif merged in shapes and merged not in state and up in state:
            state[merged] = stacked_rows([state.pop(name), state.pop(up)])


def read_bigdl(tensors: State, format: Any, empty_model: Any, source: str) -> State:
    """`empty_model` gives the shapes."""
    if format not in _FORMATS:
        raise ValueError(
            f"{source} was saved by BigDL in {format}, and only sym_int4, asym_int4 and sym_int8 "
            "can be read. Load the original float model."
        )
    config, state = empty_model.config.get_text_config(), State()
    is_merged = any(".qkv_proj." in name for name in tensors)
    if config.model_type == "rwkv" or (config.model_type.startswith("minicpm") and is_merged):
        raise unsupported(source, f"BigDL has rescaled the weights of this {config.model_type}")
    # It may have been saved with a head, or without.
    body, prefix = empty_model.base_model, empty_model.base_model_prefix
    shapes = {
        name: parameter.shape
        for module, start in ((body, ""), (body, prefix), (empty_model, ""))
        for name, parameter in module.named_parameters(start, remove_duplicate=False)
    }
    for name, tensor in tensors.items():
        if tensor.dtype == torch.uint8 and tensor.dim() == 1:
            try:
                side = _known_side(name, shapes, config.hidden_size)
                tensor = RoundedSource.of(_matrix(tensor, format, **side))
            except (RuntimeError, ValueError):
                raise ValueError(
                    f"{name} in {source} does not hold {format} weights of the shape that its "
                    "config.json gives. Convert the original model."
                ) from None
        may_be_padded = ".mlp." in name and len(shapes.get(name, ())) == 2
        state[name] = _without_padding(tensor, shapes[name]) if may_be_padded else tensor
    try:
        _regroup(state, shapes)
    except (RuntimeError, IndexError):
        raise ValueError(
            f"The projections in {source} do not fit its config.json. Convert the original model."
        ) from None
    return state
