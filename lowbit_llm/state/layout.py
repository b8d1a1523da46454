"""The stores that a model's layers need, and where each lies in a sequence's memory."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..kernels import structs
from ..kernels.pages import PageShape
from ..kernels.structs import STATE_COLUMNS


@dataclass(frozen=True)
class KV:
    kv_heads: int
    head_size: int
    window: int  # keys that a query sees, itself included; 0: all


@dataclass(frozen=True)
class ConvHistory:
    """The last inputs of a causal convolution."""

    channels: int
    taps: int

    @property
    def state_floats(self) -> int:
        return (self.taps - 1) * self.channels

    @property
    def log_floats(self) -> int:
        return self.channels

    def unpack(self, state: torch.Tensor, log: torch.Tensor) -> torch.Tensor:
        """As transformers keeps it: [channels, taps], of which the oldest is never read."""
        rows = torch.cat((torch.zeros(1, self.channels), state.view(-1, self.channels), log))
        return rows[-self.taps :].T

    def pack(self, unpacked: torch.Tensor) -> torch.Tensor:
        return unpacked.T[len(unpacked.T) - self.taps + 1 :].flatten()


@dataclass(frozen=True)
class DeltaState:
    """A matrix for each value head of a gated delta net."""

    heads: int
    key_size: int
    value_size: int

    @property
    def state_floats(self) -> int:
        return self.heads * self.key_size * self.value_size

    @property
    def log_floats(self) -> int:
        return self.heads * (self.key_size + self.value_size + 1)

    def unpack(self, state: torch.Tensor, log: torch.Tensor) -> torch.Tensor:
        """As transformers keeps it: [heads, key size, value size]."""
        state = state.view(self.heads, -1, self.key_size, STATE_COLUMNS).transpose(1, 2).flatten(2)
        for entry in log:
            sizes = [self.key_size, self.value_size, 1]
            key, correction, decay = entry.view(self.heads, -1).split(sizes, dim=1)
            state = state * decay[..., None] + key[..., None] * correction[:, None]
        return state

    def pack(self, unpacked: torch.Tensor) -> torch.Tensor:
        return unpacked.unflatten(2, (-1, STATE_COLUMNS)).transpose(1, 2).flatten()


class KVPlace(NamedTuple):
    spec: KV
    int8: bool
    pool: int
    index_in_pool: int


class RecurrentPlace(NamedTuple):
    """In floats, from the start of the recurrent state and of an entry of its log."""

    spec: ConvHistory | DeltaState
    state_at: int
    log_at: int

    def state_in(self, block: torch.Tensor) -> torch.Tensor:
        return block[self.state_at : self.state_at + self.spec.state_floats]

    def log_in(self, log: torch.Tensor) -> torch.Tensor:
        return log[:, self.log_at : self.log_at + self.spec.log_floats]


@dataclass
class Layout:
    """KV stores with equal specs share pages: they form a pool. Recurrent ones share one block."""

    int8: bool
    kv: dict[int, KVPlace] = field(default_factory=dict)  # by layer
    recurrent: dict[int, list[RecurrentPlace]] = field(default_factory=dict)
    pools: dict[KV, PageShape] = field(default_factory=dict)
    state_floats: int = 0
    log_floats: int = 0

    @classmethod
    def of_one_layer(cls, spec: KV, int8: bool) -> "Layout":
        layout = cls(int8)
        layout.add_kv(0, spec)
        return layout

    @property
    def layers(self) -> set[int]:
        return self.kv.keys() | self.recurrent.keys()

    @property
    def problem(self) -> str | None:
        """Why the kernels cannot keep this state, if they cannot."""
        for spec, shape in self.pools.items():
            if not shape.is_supported:
                return (
                    f"its head size, {spec.head_size}, is not a multiple of 16 "
                    f"up to {structs.MAX_HEAD_SIZE}"
                )
        for place in (place for places in self.recurrent.values() for place in places):
            if isinstance(place.spec, DeltaState) and place.spec.value_size % STATE_COLUMNS:
                return f"its value size, {place.spec.value_size}, is not a multiple of 16"
        if len(self.pools) > structs.MAX_POOLS:
            return f"its layers have more than {structs.MAX_POOLS} kinds of KV cache"
        return None

    def add_kv(self, layer: int, spec: KV) -> KVPlace:
        before = self.pools[spec].layers if spec in self.pools else 0
        self.pools[spec] = PageShape(before + 1, spec.kv_heads, spec.head_size, self.int8)
        self.kv[layer] = KVPlace(spec, self.int8, list(self.pools).index(spec), before)
        return self.kv[layer]

    def add_recurrent(self, layer: int, spec: ConvHistory | DeltaState) -> RecurrentPlace:
        place = RecurrentPlace(spec, self.state_floats, self.log_floats)
        self.recurrent.setdefault(layer, []).append(place)
        self.state_floats += spec.state_floats
        self.log_floats += spec.log_floats
        return place
