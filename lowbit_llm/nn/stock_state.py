"""The state of a model outside the fused families, which lies in transformers' cache layers."""

from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer

from ..kernels.structs import PAGE_TOKENS
from ..state.sequence import SequenceState
from .cache import PagedLayer, PagedOnFirstUse, batch_of


def holds_nothing(layer: object) -> bool:
    """A layer that reads another's keys, as some of Gemma 4's do, has a stand-in."""
    return type(layer).__name__ == "DummyLayer"


def _tensor_bytes(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_tensor_bytes, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, torch.Tensor) else 0


class StockState(SequenceState):
    def __init__(self, layers: list[Any]) -> None:
        super().__init__()
        self.layers = layers
        # True while a forward runs, and after it was interrupted.
        self.is_mid_step = False

    @property
    def is_recurrent(self) -> bool:
        by_token = PagedLayer, PagedOnFirstUse, DynamicLayer
        return not all(type(layer) in by_token or holds_nothing(layer) for layer in self.layers)

    def reachable(self, length: int) -> int:
        is_lost = self.is_recurrent and (self.is_mid_step or length < len(self.tokens))
        return 0 if is_lost else min(length, len(self.tokens))

    def rewind(self, length: int) -> int:
        length, is_recurrent = self.reachable(length), self.is_recurrent
        del self.tokens[length:]
        for layer in self.layers:
            if is_recurrent and length == 0:
                layer.reset()
            elif not is_recurrent and not holds_nothing(layer):
                # After an interrupt, layers can differ in length.
                layer.crop(min(0, length - layer.get_seq_length()))
        self.is_mid_step = False
        self.is_past_rope_boundary &= length > 0
        return length

    def nbytes(self, length: int) -> int:
        """Layers show their size only when they hold something, so it must have been fed."""
        length, total = length + -length % PAGE_TOKENS, 0
        for layer in self.layers:
            if isinstance(layer, PagedLayer):
                total += layer.batch.rows[0].nbytes(length)
                continue
            for name, value in vars(layer).items():
                is_fixed = name.startswith(("conv_states", "recurrent_states", "cumulative"))
                total += _tensor_bytes(value) * (1 if is_fixed else length / len(self.tokens))  # type: ignore[assignment]
        return int(total)


def state_of(cache: Cache) -> SequenceState:
    """For a cache of one sequence without padding."""
    if (batch := batch_of(cache)) is None:
        return StockState(cache.layers)
    batch.require_batch(1)
    return batch.rows[0]
