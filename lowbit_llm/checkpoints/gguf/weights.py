"""GGUF tensors under transformers' names, with llama.cpp's rearrangements undone."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from gguf import ReaderTensor

from ..leftovers import UnsupportedError
from ..mtp_tensors import JOINT
from .architectures import architectures
from .blocks import data_of, matrix_of
from .container import GGUFFile
from .layout import Block, Layout, Tensors
from .metadata import Metadata
from .rope import TABLES
from .steps import split_qkv, stack_experts

# Rotary frequencies that the config gives, and scales for rounding activations.
_HARMLESS = ("attn_rot_embd", "attn_rot_embd.weight", ".input_scale")
_SHARED_WITH_THE_MODEL = ("nextn.embed_tokens.weight", "nextn.shared_head_head.weight")


def _load(tensor: ReaderTensor) -> Any:
    data = data_of(tensor)
    if data.dim() > 3:
        raise UnsupportedError(f"its tensor {tensor.name} has {data.dim()} dimensions")
    if data.dim() == 1:
        is_float = data.is_floating_point()
        return data if is_float else matrix_of(data[None], tensor.tensor_type, tensor.name)[0]
    matrices = [
        each if each.is_floating_point() else matrix_of(each, tensor.tensor_type, tensor.name)
        for each in (data if data.dim() == 3 else [data])
    ]
    return matrices if data.dim() == 3 else matrices[0]


def _renamed(tensors: Tensors, table: dict[str, str], prefix: str = "") -> Tensors:
    """`prefix` is what the file has before these names."""
    old_names: dict[str, str] = {}
    for name in tensors:
        module, _, kind = name.rpartition(".")
        if name not in table and (module not in table or kind not in ("weight", "bias")):
            raise UnsupportedError(f"its tensor {prefix}{name:.200} has no known place")
        other = old_names.setdefault(table.get(name) or f"{table[module]}.{kind}", name)
        if other != name:
            raise UnsupportedError(f"it has both {prefix}{other} and {prefix}{name}")
    return {new: tensors[old] for new, old in old_names.items()}


def _read_block(block: Block, layout: Layout) -> Tensors:
    """Under the names in a decoder layer, or in the model for the tensors outside the blocks."""
    if block.index is None:
        table, prefix, steps = layout.top_table(), "", layout.top_steps
    else:
        table, prefix = layout.block_table(), f"blk.{block.index}."
        steps = [*layout.steps, stack_experts(), *([] if "attn_qkv" in table else [split_qkv])]
    for step in steps:
        step(block)
    found = block.found | _renamed(block, table, prefix)
    if stacks := [name for name, tensor in found.items() if isinstance(tensor, list)]:
        raise ValueError(f"{prefix}{stacks[0]} has three dimensions")
    return {
        name: tensor.float() - 1 if re.fullmatch(layout.offset_norms, name) else tensor
        for name, tensor in found.items()
    }


def _read_blocks(
    file: GGUFFile, config: Any, indices: list[int | None]
) -> tuple[Layout, list[Block]]:
    get = Metadata(file)
    layout = architectures()[get.architecture](get)
    blocks = {index: Block(index, get, config) for index in indices}
    for name, tensor in file.tensors.items():
        if name in TABLES or name.endswith(_HARMLESS) or re.fullmatch(layout.unused, name):
            continue
        match = re.fullmatch(r"blk\.(\d+)\.(.*)", name)
        index, own_name = (int(match[1]), match[2]) if match else (None, name)
        if index is not None and index >= get("block_count"):
            raise ValueError(f"its tensor {name} lies past its {get.layers} layers")
        if index in blocks and own_name not in _SHARED_WITH_THE_MODEL:
            blocks[index][own_name] = _load(tensor)
    return layout, list(blocks.values())


@contextmanager
def _blaming(file: GGUFFile) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise file.damaged(f"a layer lacks {error}") from None
    except (ValueError, RuntimeError, IndexError, TypeError, AttributeError) as error:
        raise file.error(error) from None


def read_weights(file: GGUFFile, config: Any) -> dict[str, torch.Tensor]:
    with _blaming(file):
        layout, (top, *blocks) = _read_blocks(file, config, [None, *range(Metadata(file).layers)])
        state = _read_block(top, layout)
        for block in blocks:
            found = _read_block(block, layout)
            state |= {f"{layout.layers}.{block.index}.{name}": t for name, t in found.items()}
        return state


def read_prediction_block(file: GGUFFile, config: Any) -> dict[str, torch.Tensor]:
    """The block after the last layer, as `read_mtp_tensors` gives it. Empty without one."""
    with _blaming(file):
        layout, (block,) = _read_blocks(file, config, [config.num_hidden_layers])
        if f"nextn.{JOINT[2]}" not in block:
            return {}
        joint = {name: block.pop(f"nextn.{name}") for name in JOINT}
        if (norm := file.tensors.get("output_norm.weight")) is not None:
            block.setdefault("nextn.shared_head_norm.weight", _load(norm))
        return joint | _read_block(block, layout)
