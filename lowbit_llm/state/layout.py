"""The stores that a model's layers need, and where each lies in a sequence's memory."""

import warnings
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from ..kernels import structs
from ..kernels.pages import CPU, CacheFormat, PageShape
from ..kernels.structs import STATE_COLUMNS


@dataclass(frozen=True)
class KV:
    kv_heads: int
    head_size: int
    window: int  # keys that a query sees, itself included; 0: all
    # As in PageShape.
    value_size: int | None = None
    keys_by_token: bool = False
    index_run: int = 0
    device: torch.device = CPU

    def page_shape(self, layers: int, format: CacheFormat = "float16") -> PageShape:
        """An indexer's keys are small, and their rounding would change which keys are seen."""
        kind = self.value_size, self.keys_by_token, self.index_run
        shape = PageShape(layers, self.kv_heads, self.head_size, False, *kind)
        if format == "float16" or self.index_run:
            return shape
        packed = shape._replace(packed_bits=4 if format == "int4" else 8)
        if self.device == CPU and not self.keys_by_token and not packed.problem:
            return packed
        if format == "int4":
            warnings.warn(
                'kv_cache="int4" needs the CPU, heads of a multiple of 64, and attention '
                "that is neither latent nor sparse. Other layers keep their cache in int8.",
                stacklevel=1,
            )
        return shape._replace(int8=True)


@dataclass(frozen=True)
class ConvHistory:
    """The last inputs of a causal convolution."""

    channels: int
    taps: int  # the tokens that it spans

    @property
    def state_floats(self) -> int:
        return (self.taps - 1) * self.channels

    @property
    def log_floats(self) -> int:
        return self.channels

    def unpack(self, state: torch.Tensor, log: torch.Tensor) -> torch.Tensor:
        """As transformers keeps it: [channels, taps], of which the oldest is never read."""
        rows = torch.cat((state.new_zeros(1, self.channels), state.view(-1, self.channels), log))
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


@dataclass(frozen=True)
class ScanState(DeltaState):
    """Mamba 2's, which transformers keeps transposed."""

    def unpack(self, state: torch.Tensor, log: torch.Tensor) -> torch.Tensor:
        return super().unpack(state, log).mT

    def pack(self, unpacked: torch.Tensor) -> torch.Tensor:
        return super().pack(unpacked.mT)


class KVPlace(NamedTuple):
    spec: KV
    format: CacheFormat
    pool: int
    index_in_pool: int
    pool_on_device: int  # kernels see only the pools of their own device

    @property
    def device(self) -> torch.device:
        return self.spec.device

    @property
    def shape(self) -> PageShape:
        """Of a page that holds only this store."""
        return self.spec.page_shape(1, self.format)


class RecurrentPlace(NamedTuple):
    """In floats, from the start of its device's recurrent block and of an entry of its log."""

    spec: ConvHistory | DeltaState
    state_at: int
    log_at: int
    device: torch.device

    def state_in(self, block: torch.Tensor) -> torch.Tensor:
        return block[self.state_at : self.state_at + self.spec.state_floats]

    def log_in(self, log: torch.Tensor) -> torch.Tensor:
        return log[:, self.log_at : self.log_at + self.spec.log_floats]


@dataclass
class Layout:
    """KV stores with equal specs share pages: they form a pool. Recurrent ones share a block.

    Each store lies on its layer's device.
    """

    cache_format: CacheFormat = "float16"
    depth: int = 1  # the model's layers, of which some may have no store
    kv: dict[int, KVPlace] = field(default_factory=dict)  # by layer
    recurrent: dict[int, list[RecurrentPlace]] = field(default_factory=dict)
    pools: dict[KV, PageShape] = field(default_factory=dict)
    # The floats of each device's recurrent block, and of an entry of its log.
    blocks: dict[torch.device, tuple[int, int]] = field(default_factory=dict)
    device: torch.device = field(default=CPU, compare=False)  # of the stores that are added next

    state_floats = property(lambda self: sum(floats for floats, _ in self.blocks.values()))
    log_floats = property(lambda self: sum(floats for _, floats in self.blocks.values()))

    @classmethod
    def of_one_layer(cls, spec: KV, cache_format: CacheFormat) -> "Layout":
        layout = cls(cache_format)
        layout.add_kv(0, spec)
        return layout

    @property
    def layers(self) -> set[int]:
        return self.kv.keys() | self.recurrent.keys()

    @property
    def problem(self) -> str | None:
        """Why the kernels cannot keep this state, if they cannot."""
        for shape in self.pools.values():
            if shape.problem:
                return shape.problem
        for place in (place for places in self.recurrent.values() for place in places):
            if isinstance(place.spec, DeltaState) and place.spec.value_size % STATE_COLUMNS:
                return f"its value size, {place.spec.value_size}, is not a multiple of 16"
        if max(Counter(spec.device for spec in self.pools).values(), default=0) > structs.MAX_POOLS:
            return f"its layers have more than {structs.MAX_POOLS} kinds of KV cache"
        return None

    def add_kv(self, layer: int, spec: KV) -> KVPlace:
        spec = replace(spec, device=self.device)
        before = self.pools[spec].layers if spec in self.pools else 0
        self.pools[spec] = spec.page_shape(before + 1, self.cache_format)
        beside = [each for each in self.pools if each.device == self.device]
        pool = list(self.pools).index(spec)
        place = KVPlace(spec, self.cache_format, pool, before, beside.index(spec))
        if not spec.index_run:
            self.kv[layer] = place
        return place

    def add_recurrent(self, layer: int, spec: ConvHistory | DeltaState) -> RecurrentPlace:
        state_at, log_at = self.blocks.get(self.device, (0, 0))
        place = RecurrentPlace(spec, state_at, log_at, self.device)
        self.recurrent.setdefault(layer, []).append(place)
        self.blocks[self.device] = state_at + spec.state_floats, log_at + spec.log_floats
        return place
