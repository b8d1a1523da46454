"""A recurrent layer's part of a BatchState, in the form that transformers knows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from transformers.cache_utils import Cache, LinearAttentionLayer

from ..state.program_state import Advance
from .batch_view import BatchView
from .lazy import LazyTensor

_READ_ONLY = (
    "This cache's recurrent state belongs to a fused model, which alone can change it. Pass the "
    "cache only to the model that returned it."
)


class _ReadOnly(LazyTensor):
    """Details: the tensor."""

    write_error = _READ_ONLY

    def materialize(self) -> torch.Tensor:
        return self.details[0]  # type: ignore[no-any-return]


def _first(states: Any) -> torch.Tensor:
    """Newer releases of transformers keep several states in a layer."""
    return states[0] if isinstance(states, dict) else states  # type: ignore[no-any-return]


class RecurrentLayer(BatchView, LinearAttentionLayer):
    """Its stores are a convolution's history and then, perhaps, a recurrent state."""

    number_of_states = 1
    is_compileable = False

    def _read(self, store: int) -> torch.Tensor | None:
        places = self.batch.layout.recurrent[self.index]
        if not self.batch.slots or store >= len(places):
            return None
        place = places[-2:][store]
        return torch.stack([row.read_recurrent(place) for row in self.batch.rows])

    def _shown(self, store: int) -> dict[int, torch.Tensor | None]:
        states = self._read(store)
        return {0: None if states is None else _ReadOnly(tuple(states.shape), states)}

    conv_states = property(lambda self: self._shown(0))
    recurrent_states = property(lambda self: self._shown(1))
    has_previous_state = property(lambda self: {0: self.batch.slots > 0})
    record_past = property(lambda self: self.batch.tentative_tokens > 0)

    def activate_past_recording(self, recurrent_states_to_keep: int = 0) -> None:
        self.batch.tentative_tokens = recurrent_states_to_keep or 64

    def update_conv_state(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        raise ValueError(_READ_ONLY)

    update_recurrent_state = increase_count = update_conv_state

    @contextmanager
    def as_stock_layer(self, cache: Cache, advances: Sequence[Advance]) -> Iterator[None]:
        """For the layer's own forward, whose new state then goes into the advances."""
        stock = LinearAttentionLayer()
        for store, update in enumerate((stock.update_conv_state, stock.update_recurrent_state)):
            if (states := self._read(store)) is not None:
                update(states)
        cache.layers[self.index] = stock
        try:
            yield
        finally:
            cache.layers[self.index] = self
        places = self.batch.layout.recurrent[self.index]
        for place, states in zip(places, (stock.conv_states, stock.recurrent_states), strict=False):
            for advance, state in zip(advances, _first(states).detach(), strict=True):
                if advance.new is not None:
                    place.state_in(advance.new.on(place.device).block).copy_(place.spec.pack(state))
