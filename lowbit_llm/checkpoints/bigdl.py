"""Folders that BigDL-LLM or ipex-llm saved. Their weights are flat bytes without a shape."""

import dataclasses
from typing import Any

import torch

from ..formats import STORED_FORMATS
from ..formats.panels import Fields
from ..formats.rounded import RoundedMatrix
from ..kernels.memory import releaser
from ..kernels.structs import GROUP_SIZE
from ..nn.sources import RoundedSource
from .bits import bit_fields

FORMAT_KEY = "bigdl_transformers_low_bit"
# A block has its scale, perhaps its minimum, and then the codes of 64 weights.
_FORMATS = {
    "sym_int4": "sym_int4",
    "woq_int4": "sym_int4",
    "asym_int4": "asym_int4",
    "sym_int8": "sym_int8.f32",
}


def _matrix(data: torch.Tensor, name: str, rows: int | None, columns: int) -> RoundedMatrix:
    """Given `rows`, the stored rows may be wider than `columns`: some MLPs are padded."""
    format = STORED_FORMATS[_FORMATS[name]]
    block_bytes, header = format.block_bytes // 16, format.header_bytes // 16
    groups = -(-columns // GROUP_SIZE)
    blocks = (
        data.view(-1, groups, block_bytes) if rows is None else data.view(rows, -1, block_bytes)
    )
    if blocks.shape[1] < groups:
        raise RuntimeError

    def read(wanted: torch.Tensor) -> Fields:
        own = blocks[wanted, :groups]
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


def read_bigdl(
    tensors: dict[str, torch.Tensor], format: Any, empty_model: Any, source: str
) -> dict[str, torch.Tensor]:
    """`empty_model` gives the shapes."""
    if format not in _FORMATS:
        raise ValueError(
            f"{source} was saved by BigDL in {format}, and only sym_int4, asym_int4 and sym_int8 "
            "can be read. Load the original float model."
        )
    config, state = empty_model.config, dict[str, torch.Tensor]()
    shapes = {name: p.shape for name, p in empty_model.named_parameters(remove_duplicate=False)}
    for name, tensor in tensors.items():
        whole: Any = tensor
        if tensor.dtype == torch.uint8:
            # Merged and renamed layers take the hidden state, but for ChatGLM's down projection.
            width = (
                config.intermediate_size
                if "dense_4h_to_h" in name and name not in shapes
                else config.hidden_size
            )
            rows, columns = shapes.get(name, (None, width))
            try:
                whole = _matrix(tensor, format, rows if "down_proj" in name else None, columns)
            except RuntimeError:
                raise ValueError(
                    f"{name} in {source} does not hold rows of {columns} {format} weights. "
                    "Convert the original model."
                ) from None
            if rows is not None and whole.rows > rows and ".mlp." in name:
                whole = dataclasses.replace(whole, rows=rows)
        parts = {name: whole}
        if ".qkv_proj." in name and name not in shapes:
            names = [name.replace("qkv_proj", f"{letter}_proj") for letter in "qkv"]
            sizes = [shapes[each.replace(".bias", ".weight")][0] for each in names]
            if sum(sizes) != (len(whole) if whole is tensor else whole.rows):
                raise ValueError(
                    f"{name} in {source} does not fit its config.json. Convert the original model."
                )
            pieces = torch.arange(sum(sizes)).split(sizes)
            parts = {
                n: whole[r] if whole is tensor else whole.select(r)
                for n, r in zip(names, pieces, strict=True)
            }
        state |= {
            n: part if isinstance(part, torch.Tensor) else RoundedSource.of(part)
            for n, part in parts.items()
        }
    return state
