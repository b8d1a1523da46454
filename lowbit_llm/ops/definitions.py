"""The ops, which know no device. Each reads and writes columns of buffers [tokens, width].

`check` raises ValueError, in words that complete "this layer is not fused because", unless the
op's shapes fit each other. twins.py says in torch what each op computes.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ..kernels import structs
from ..kernels.structs import PANEL_ROWS, Activation, Pairing
from ..state.layout import ConvHistory, DeltaState, KVPlace, RecurrentPlace, ScanState
from .operands import (
    Attention,
    Experts,
    ExpertShare,
    Linear,
    Norm,
    Part,
    Slice,
    has_heads,
    is_plain,
    normalizes,
    require,
    take_and_give,
)


def _has_shape(tensor: torch.Tensor | None, *shape: int) -> bool:
    return tensor is None or tensor.shape == shape


class Op:
    def check(self) -> None:
        raise NotImplementedError

    def slices(self) -> list[Slice]:
        values: list[Any] = [*vars(self).values(), *getattr(self, "sources", ())]
        return [value for value in values if isinstance(value, Slice)]


@dataclass(frozen=True, eq=False)
class Embed(Op):
    table: Linear
    scale: torch.Tensor | None
    destination: Slice

    def check(self) -> None:
        require(is_plain(self.destination, self.table.columns), "embeddings")
        require(self.scale is None or self.scale.numel() == 1, "embeddings")


@dataclass(frozen=True, eq=False)
class Project(Op):
    """The outputs of the weights lie side by side."""

    source: Slice
    norm: Norm | None
    weights: tuple[Linear, ...]
    destination: Slice
    accumulate: bool = False

    def check(self) -> None:
        require(self.source.count == self.destination.count == 1)
        require(0 < len(self.weights) <= structs.MAX_MATRICES)
        require(take_and_give(self.weights, self.source.size, self.destination.size))
        require(normalizes(self.norm, self.source), "norms")


@dataclass(frozen=True, eq=False)
class ProjectHeads(Op):
    """Each head has its own rows of the weight, which start `head_stride` rows apart."""

    source: Slice
    weight: Linear
    head_stride: int
    destination: Slice

    def check(self) -> None:
        last = (self.source.count - 1) * self.head_stride
        require(self.source.count == self.destination.count and self.weight.lora is None)
        require(self.head_stride % PANEL_ROWS == 0 and self.weight.columns == self.source.size)
        require(last >= 0 and last + self.destination.size == self.weight.rows)
        require(_has_shape(self.weight.bias, self.weight.rows))


@dataclass(frozen=True, eq=False)
class FloatProject(Op):
    """For small weights that stay in float, such as a router's."""

    source: Slice
    weight: torch.Tensor
    bias: torch.Tensor | None
    destination: Slice

    def check(self) -> None:
        require(self.source.count == self.destination.count == 1)
        require(self.weight.shape == (self.destination.size, self.source.size))
        require(_has_shape(self.bias, self.destination.size))


@dataclass(frozen=True, eq=False)
class GatedMlp(Op):
    source: Slice
    norm: Norm | None
    gate_up: tuple[Linear, ...]  # gate and up, or one weight with both
    down: Linear
    activation: Activation
    destination: Slice
    accumulate: bool = False

    def check(self) -> None:
        width = self.down.columns
        require(self.source.count == self.destination.count == 1)
        require([each.rows for each in self.gate_up] in ([2 * width], [width, width]))
        require(take_and_give(self.gate_up, self.source.size, 2 * width))
        require(take_and_give((self.down,), width, self.destination.size))
        require(normalizes(self.norm, self.source), "norms")


@dataclass(frozen=True, eq=False)
class Normalize(Op):
    """Each head by itself."""

    source: Slice
    norm: Norm
    destination: Slice
    accumulate: bool = False

    def check(self) -> None:
        require(has_heads(self.destination, self.source.count, self.source.size))
        require(normalizes(self.norm, self.source), "norms")


@dataclass(frozen=True, eq=False)
class Combine(Op):
    """source * activation(gate * gate_scale) * scale * factor, leaving out what is None.

    As in torch, one head or one column stands for all. A destination with only one gets their sum.
    """

    source: Slice | None
    gate: Slice | None
    destination: Slice
    accumulate: bool = False
    activation: Activation = Activation.IDENTITY
    gate_scale: float = 1.0
    scale: float = 1.0
    factor: torch.Tensor | None = None

    def check(self) -> None:
        require(len({each.count for each in self.slices()} - {1}) <= 1)
        require(len({each.size for each in self.slices()} - {1}) <= 1)
        require(self.factor is None or self.factor.numel() == 1, "scales")


@dataclass(frozen=True, eq=False)
class Angles(Op):
    """Copies each token's cosines and then its sines from a rotary table."""

    rotary_table: int
    destination: Slice

    def check(self) -> None:
        require(self.destination.count == 1 and self.destination.size % 2 == 0, "angles")


@dataclass(frozen=True, eq=False)
class Rotate(Op):
    """Normalizes heads in place, and turns their first columns by what Angles has given."""

    heads: Slice
    norm: Norm | None
    angles: Slice
    pairing: Pairing

    def check(self) -> None:
        size, most = self.angles.size, min(self.heads.size, structs.MAX_HEAD_SIZE)
        require(self.angles.count == 1 and size % 2 == 0 and size <= most, "angles")
        require(normalizes(self.norm, self.heads), "norms")


@dataclass(frozen=True, eq=False)
class WriteKV(Op):
    """Normalizes and turns queries and keys in place, and caches keys and values."""

    queries: Slice | None
    keys: Slice
    values: Slice
    query_norm: Norm | None
    key_norm: Norm | None
    rotary_table: int  # -1: none
    pairing: Pairing
    attention: Attention

    def check(self) -> None:
        attention = self.attention
        attention.check(self.queries)
        require(has_heads(self.keys, attention.kv_heads, attention.head_size))
        require(has_heads(self.values, attention.kv_heads, attention.value_size))
        require(normalizes(self.query_norm, self.queries), "norms")
        require(normalizes(self.key_norm, self.keys), "norms")


@dataclass(frozen=True, eq=False)
class ChooseKeys(Op):
    """An indexer. It caches the key of every `run`-th token, which stands for that run of tokens.

    A run's score is the sum over the heads of weight * relu(query . key). `destination` gets the
    numbers of the best runs in ascending order, and infinity where there are too few.
    """

    queries: Slice
    keys: Slice
    head_weights: Slice | None
    store: KVPlace
    destination: Slice

    run = property(lambda self: self.store.spec.index_run)
    slots = property(lambda self: self.store.spec.page_shape(1).index_slots)
    pool = property(lambda self: self.store.pool_on_device)
    cache_layer = property(lambda self: self.store.index_in_pool)

    def check(self) -> None:
        queries, spec = self.queries, self.store.spec
        require(0 < spec.index_run <= structs.PAGE_TOKENS and spec.kv_heads == 1, "indexers")
        require(is_plain(self.keys, spec.head_size) and queries.size == spec.head_size, "indexers")
        require(queries.starts[-1] + queries.size == queries.offset + queries.width, "indexers")
        require(has_heads(self.head_weights, 1, queries.count), "indexers")
        require(self.destination.count == 1 and self.destination.size > 0, "indexers")


@dataclass(frozen=True, eq=False)
class Attend(Op):
    """Causal attention over the cache."""

    queries: Slice
    attention: Attention
    destination: Slice
    sinks: torch.Tensor | None = None  # one more score for each head, whose value is zero
    # Latent attention caches a latent as the key, and the rotary part of the keys as the value, as
    # transformers does. These queries multiply that part, and the output is made of the latents.
    value_queries: Slice | None = None
    # From ChooseKeys. A token sees those runs, and the tokens after its last whole run.
    chosen: Slice | None = None
    chosen_run: int = 1

    def check(self) -> None:
        attention, heads = self.attention, self.attention.heads
        attention.check(self.queries)
        size = attention.head_size if self.value_queries else attention.value_size
        require(has_heads(self.destination, heads, size) and _has_shape(self.sinks, heads))
        require(has_heads(self.value_queries, heads, attention.value_size))
        require(attention.keys_by_token or not (self.value_queries or self.chosen), "caches")
        require(self.chosen_run > 0 and (self.chosen is None or self.chosen.count == 1), "indexers")


@dataclass(frozen=True, eq=False)
class Conv(Op):
    """A causal convolution of each channel. The sources' heads are the channels."""

    sources: tuple[Slice, ...]
    weight: torch.Tensor  # [channels, 1, taps]
    store: RecurrentPlace
    destination: Slice
    bias: torch.Tensor | None = None
    activation: Activation = Activation.IDENTITY
    dilation: int = 1

    taps = property(lambda self: self.weight.shape[-1])

    def check(self) -> None:
        channels, span = sum(each.width for each in self.sources), (self.taps - 1) * self.dilation
        if not 0 < self.taps <= structs.MAX_TAPS:
            raise ValueError(f"its convolution has more than {structs.MAX_TAPS} taps")
        if self.activation not in (Activation.IDENTITY, Activation.SILU):
            raise ValueError("its convolution's activation is not SiLU")
        require(0 < len(self.sources) <= 3 and is_plain(self.destination, channels))
        require(self.weight.shape == (channels, 1, self.taps), "convolutions")
        require(_has_shape(self.bias, channels) and self.dilation > 0, "convolutions")
        require(self.store.spec == ConvHistory(channels, span + 1), "convolutions")


@dataclass(frozen=True, eq=False)
class _Recurrence(Op):
    """Each value head has a matrix as its state, and each key head serves a run of them."""

    queries: Slice
    keys: Slice
    values: Slice
    time_step: Slice  # the decay is exp(-exp(log_rate) * softplus(time_step + time_step_bias))
    log_rate: torch.Tensor
    time_step_bias: torch.Tensor
    store: RecurrentPlace
    destination: Slice

    def _check(self, state: type[DeltaState]) -> None:
        keys, heads, size = self.keys, self.values.count, self.values.size
        for each in (keys.size, size):
            if each % 16 or not 0 < each <= structs.MAX_HEAD_SIZE:
                most = structs.MAX_HEAD_SIZE
                raise ValueError(f"its head size, {each}, is not a multiple of 16 up to {most}")
        require(has_heads(self.queries, keys.count, keys.size) and heads % keys.count == 0)
        require(has_heads(self.time_step, heads, 1) and has_heads(self.destination, heads, size))
        require(self.log_rate.shape == self.time_step_bias.shape == (heads,), "decays")
        require(self.store.spec == state(heads, keys.size, size), "states")


@dataclass(frozen=True, eq=False)
class DeltaRule(_Recurrence):
    """The gated delta rule."""

    beta: Slice  # before its sigmoid

    def check(self) -> None:
        self._check(DeltaState)
        require(has_heads(self.beta, self.values.count, 1))


@dataclass(frozen=True, eq=False)
class Scan(_Recurrence):
    """Mamba 2's selective scan, whose C, B and x are the queries, keys and values."""

    skip: torch.Tensor  # D
    least_step: float
    most_step: float

    def check(self) -> None:
        self._check(ScanState)
        require(self.skip.shape == (self.values.count,), "decays")
        require(self.least_step <= self.most_step, "time steps")


@dataclass(frozen=True, eq=False)
class Route(Op):
    """The top of a softmax or of sigmoids. `routing` gets experts' shares, then their numbers."""

    scores: Slice  # overwritten
    routing: Slice
    renormalize: bool  # divides the shares by their sum plus `epsilon`
    epsilon: float = 0.0
    is_sigmoid: bool = False
    bias: torch.Tensor | None = None  # counts for the choice, and not for the shares
    # Experts come from the best groups, judged by the sum of their `best_of_group` best.
    groups: int = 1
    chosen_groups: int = 1
    best_of_group: int = 2
    scale: float = 1.0
    expert_scales: torch.Tensor | None = None

    def check(self) -> None:
        count = self.scores.size
        require(self.scores.count == self.routing.count == 1, "experts")
        require(0 < self.chosen_groups <= self.groups and count % self.groups == 0, "experts")
        eligible = count // self.groups * self.chosen_groups
        require(self.routing.size in range(2, 2 * eligible + 1, 2), "experts")
        require(self.best_of_group in (1, 2), "experts")
        require(_has_shape(self.bias, count) and _has_shape(self.expert_scales, count), "experts")


@dataclass(frozen=True, eq=False)
class RoutedExperts(Op):
    """It must follow the Route that writes its `routing`."""

    source: Slice
    routing: Slice
    experts: Experts
    destination: Slice
    accumulate: bool = False
    share: ExpertShare | None = None

    def check(self) -> None:
        size = self.experts.hidden_size
        self.experts.check()
        require(is_plain(self.source, size) and is_plain(self.destination, size), "experts")
        require(is_plain(self.routing, 2 * self.experts.per_token), "experts")
        if share := self.share:
            require(0 <= share.first <= share.end <= self.experts.count, "experts")
            require(size <= share.link.board_floats, "experts")


@dataclass(frozen=True, eq=False)
class ExpertSlots(Op):
    """RoutedExperts before its sum, for devices that hold only some experts.

    Each choice of a token is a slot, and has a head of `destination`. Expert -1 leaves it as it is.
    """

    source: Slice
    routing: Slice
    experts: Experts
    destination: Slice

    def check(self) -> None:
        size, per_token = self.experts.hidden_size, self.experts.per_token
        replace(self.experts, per_token=1).check()
        require(is_plain(self.source, size) and is_plain(self.routing, 2 * per_token), "experts")
        require(has_heads(self.destination, per_token, size), "experts")


@dataclass(frozen=True, eq=False)
class Select(Op):
    """Drops the tokens that need no logits. No later op may write to a store."""

    buffers: int  # so many, from the first, are in use

    def check(self) -> None:
        require(self.buffers > 0, "buffers")


@dataclass(frozen=True, eq=False)
class Gather(Op):
    """Between the ranks of a split model, which all run it. Afterwards each has every part."""

    link: Any  # a structs.Link
    parts: tuple[Part, ...]

    width = property(lambda self: sum(part.size for part in self.parts))

    def slices(self) -> list[Slice]:
        return [Slice(part.buffer, part.offset, part.size) for part in self.parts]

    def check(self) -> None:
        if not 0 < self.width <= self.link.board_floats:
            raise ValueError(f"ranks cannot exchange {self.width} numbers for one token")


# They write to a sequence's stores, and so need all its tokens.
STATEFUL = WriteKV, ChooseKeys, Conv, DeltaRule, Scan
