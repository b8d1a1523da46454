"""A decoder's rotary tables, from its own module, which knows every kind of scaling."""

import os
import threading
from typing import Any

import torch
from torch import nn

from .family import Family

Rotary = tuple[torch.Tensor, torch.Tensor]  # cos and sin, [batch or 1, tokens, rotary size]

# Dynamic and LongRoPE modules rewrite their frequencies in each call.
_rotary_lock = threading.Lock()


def _renew_rotary_lock() -> None:
    """The thread that held it when the process forked does not exist in the child."""
    global _rotary_lock
    _rotary_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_rotary_lock)


def _rotary_positions(rotary: nn.Module, position_ids: torch.Tensor) -> torch.Tensor:
    """M-RoPE takes three axes, which are equal for text. A fourth before them counts the tokens."""
    if position_ids.dim() == 3:
        return position_ids[1:] if len(position_ids) == 4 else position_ids
    return position_ids.expand(3, -1, -1) if hasattr(rotary, "mrope_section") else position_ids


def as_halves(family: Family, table: Any) -> Rotary:
    """What a rotary module gives, with all angles in the first half, as the ops take them."""
    if torch.is_tensor(table):
        angles = table.real, table.imag
    elif family.rotary_repeats == "halves":
        return table  # type: ignore[no-any-return]
    else:
        step = 2 if family.rotary_repeats == "adjacent" else 1
        angles = table[0][..., ::step], table[1][..., ::step]
    return torch.cat([angles[0]] * 2, dim=-1), torch.cat([angles[1]] * 2, dim=-1)


def rotary_tables(decoder: Any, family: Family, position_ids: torch.Tensor) -> list[Rotary]:
    """One for each of the family's kinds, and then any scale of the queries."""
    if (rotary := decoder._modules.get("rotary_emb")) is None:
        return []
    position_ids = position_ids.to(next(rotary.buffers(), position_ids).device)
    like = position_ids.new_empty(0, dtype=torch.float32)
    positions = _rotary_positions(rotary, position_ids)
    with _rotary_lock:
        tables = [
            as_halves(family, rotary(like, positions, *([] if kind is None else [kind])))
            for kind in family.rotary_kinds(decoder.config)
        ]
    if family.query_scale:
        scale = family.query_scale(decoder.config, position_ids).float()[..., None].repeat(1, 1, 2)
        tables.append((scale, scale))
    return tables
