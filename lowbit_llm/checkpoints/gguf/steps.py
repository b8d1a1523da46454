"""Steps that undo the converter's work on a block. None of them rounds a weight again, and each
passes over a block that lacks its tensors. A name without an ending covers a weight and its bias.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ...nn.sources import ExpertsSource, interleave_halves, rows_of, stacked_rows
from ..leftovers import UnsupportedError
from .layout import Block, Step


def _endings(block: Block, name: str) -> Iterator[str]:
    return (ending for ending in ("", ".weight", ".bias") if name + ending in block)


def _put(block: Block, name: str, tensor: Any, made_of: str) -> None:
    if name in block:
        raise UnsupportedError(f"it has both {made_of} and {name}")
    block[name] = tensor


def change(function: Callable[[Any], Any], *names: str) -> Step:
    """For small float tensors, such as a convolution's or `ssm_a`."""

    def step(block: Block) -> None:
        for name in names:
            for ending in _endings(block, name):
                block[name + ending] = function(block[name + ending])

    return step


def split_rows(block: Block, merged: str, parts: Mapping[str, torch.Tensor]) -> None:
    """Replaces a tensor by its parts, which are given as row numbers."""
    for ending in _endings(block, merged):
        tensor = block.pop(merged + ending)
        if len(tensor) != sum(map(len, parts.values())):
            raise ValueError(f"its {merged} has {len(tensor)} rows, which its metadata contradicts")
        for name, rows in parts.items():
            _put(block, name + ending, rows_of(tensor, rows), merged + ending)


def split(merged: str, **sizes: int) -> Step:
    """Into parts with these numbers of rows, from the top."""

    def step(block: Block) -> None:
        if (ending := next(_endings(block, merged), None)) is not None:
            rows = torch.arange(len(block[merged + ending]))[: sum(sizes.values())]
            split_rows(block, merged, dict(zip(sizes, rows.split([*sizes.values()]), strict=True)))

    return step


def join(merged: str, *parts: str) -> Step:
    """One below the other. `merged` may be the name of a part."""

    def step(block: Block) -> None:
        for ending in _endings(block, parts[0]):
            pieces = [block.pop(part + ending) for part in parts]
            _put(block, merged + ending, stacked_rows(pieces), parts[0] + ending)

    return step


def reorder(order: Callable[[int], torch.Tensor], *names: str) -> Step:
    """`order` takes the number of rows, and gives the file's row for each of transformers'."""

    def step(block: Block) -> None:
        for name in names:
            for ending in _endings(block, name):
                tensor = block[name + ending]
                block[name + ending] = rows_of(tensor, order(len(tensor)))

    return step


def split_qkv(block: Block) -> None:
    if "attn_qkv.weight" in block:
        get = block.metadata
        heads = get.of_layer("attention.head_count_kv", block.index, None)
        heads = heads or get.of_layer("attention.head_count", block.index)
        keys = heads * get.head_size
        values = heads * get("attention.value_length", get.head_size)
        queries = len(block["attn_qkv.weight"]) - keys - values
        split("attn_qkv", attn_q=queries, attn_k=keys, attn_v=values)(block)


def _rotary_step(shape: tuple[int, int], names: tuple[str, ...], rotary: int | None) -> Step:
    def step(block: Block) -> None:
        def order(count: int) -> torch.Tensor:
            rows = torch.arange(count).view(-1, block.metadata.head_size)
            turned = rows[:, :rotary].unflatten(1, shape).mT.flatten(1)
            return torch.cat((turned, rows[:, turned.shape[1] :]), 1).flatten()

        split_qkv(block)
        reorder(order, *names or ("attn_q", "attn_k"))(block)

    return step


def rotary_pairs_to_halves(*names: str, rotary: int | None = None) -> Step:
    """Undoes the converter's `permute`, which puts each rotary pair's rows next to each other.

    By default in all rows of each head of attn_q and attn_k; else in the first `rotary`.
    """
    return _rotary_step((-1, 2), names, rotary)


def rotary_halves_to_pairs(*names: str, rotary: int | None = None) -> Step:
    return _rotary_step((2, -1), names, rotary)


def stack_experts(transposed: bool = False, interleaved: bool = False) -> Step:
    """The flags give the module's layout: [inputs, outputs], and gate and up in turn."""

    def step(block: Block) -> None:
        gate, up, merged, down = (f"ffn_{x}_exps.weight" for x in ("gate", "up", "gate_up", "down"))
        if not isinstance(block.get(down), list):
            return
        block[down] = ExpertsSource.of([[each] for each in block[down]], transposed)
        if gate in block:
            pairs = list(zip(block.pop(gate), block.pop(up), strict=True))
            _put(block, merged, ExpertsSource.of(pairs, transposed, interleaved), gate)
        elif merged in block:
            halves = torch.arange(len(block[merged][0])).chunk(2)
            pieces = [[rows_of(each, rows) for rows in halves] for each in block[merged]]
            block[merged] = ExpertsSource.of(pieces, transposed, interleaved)
        else:
            block[up] = ExpertsSource.of([[each] for each in block[up]], transposed)
        if "ffn_gate_exps.bias" in block:
            biases = torch.cat([block.pop(f"ffn_{x}_exps.bias") for x in ("gate", "up")], 1)
            block["ffn_gate_up_exps.bias"] = interleave_halves(biases, 1) if interleaved else biases

    return step
