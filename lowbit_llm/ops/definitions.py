"""The ops, which know no device. Each reads and writes columns of buffers [tokens, width].

`check` raises ValueError, in words that complete "this layer is not fused because", unless the
op's shapes fit each other. twins.py says in torch what each op computes.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ..formats import PackedWeight
from ..kernels import structs
from ..kernels.experts import padded_rows
from ..kernels.structs import Activation
from ..state.layout import ConvHistory, DeltaState, KVPlace, RecurrentPlace


def _require(fits: object, what: str = "projections") -> None:
    if not fits:
        raise ValueError(f"its {what} do not have the sizes that the config gives")


@dataclass(frozen=True)
class Slice:
    """`count` heads of `size` columns. They lie in runs of `run` heads, `stride` columns apart."""

    buffer: int
    offset: int
    size: int
    count: int = 1
    run: int = 1
    stride: int = 0

    @property
    def width(self) -> int:
        return self.count * self.size

    @property
    def starts(self) -> list[int]:
        places = (divmod(head, self.run) for head in range(self.count))
        return [self.offset + run * self.stride + within * self.size for run, within in places]

    def heads(self, size: int) -> "Slice":
        """Plain columns, seen as heads."""
        _require(self.count == 1 and size > 0 and self.size % size == 0)
        return replace(self, size=size, count=self.size // size, stride=size)

    def split(self, *widths: int) -> list["Slice"]:
        _require(self.count == 1 and sum(widths) == self.size)
        return [
            Slice(self.buffer, self.offset + sum(widths[:index]), width)
            for index, width in enumerate(widths)
        ]

    def split_each(self, groups: int, *parts: tuple[int, int]) -> list["Slice"]:
        """For columns in which each of `groups` holds these parts: so many heads of such a size."""
        stride = sum(run * size for run, size in parts)
        _require(self.count == 1 and groups * stride == self.size)
        firsts = replace(self, size=stride).split(*(run * size for run, size in parts))
        return [
            Slice(self.buffer, first.offset, size, groups * run, run, stride)
            for first, (run, size) in zip(firsts, parts, strict=True)
        ]


def _is_plain(columns: Slice, width: int) -> bool:
    return (columns.count, columns.size) == (1, width)


def _has_heads(heads: Slice | None, count: int, size: int) -> bool:
    return heads is None or (heads.count, heads.size) == (count, size)


@dataclass(frozen=True, eq=False)
class Linear:
    name: str  # of its module, within the layer
    rows: int
    columns: int
    weight: PackedWeight | None  # None while the model is still to be converted
    bias: torch.Tensor | None = None
    lora: tuple[torch.Tensor, torch.Tensor] | None = None  # down and up


def _take_and_give(weights: tuple[Linear, ...], inputs: int, outputs: int) -> bool:
    return (
        all(each.columns == inputs for each in weights)
        and all(each.bias is None or each.bias.shape == (each.rows,) for each in weights)
        and sum(each.rows for each in weights) == outputs
    )


@dataclass(frozen=True, eq=False)
class Norm:
    """An RMS norm, which multiplies by `weight + weight_offset`."""

    weight: torch.Tensor
    epsilon: float
    weight_offset: float


def _normalizes(norm: Norm | None, width: int) -> bool:
    return norm is None or norm.weight.shape == (width,)


@dataclass(frozen=True)
class Attention:
    store: KVPlace
    heads: int
    scale: float
    soft_cap: float  # 0: none

    kv_heads = property(lambda self: self.store.spec.kv_heads)
    head_size = property(lambda self: self.store.spec.head_size)
    window = property(lambda self: self.store.spec.window)
    int8_cache = property(lambda self: self.store.int8)
    pool = property(lambda self: self.store.pool)
    cache_layer = property(lambda self: self.store.index_in_pool)

    def check(self, queries: Slice) -> None:
        if self.heads <= 0 or self.kv_heads <= 0 or self.heads % self.kv_heads:
            raise ValueError(f"its {self.heads} heads do not divide among {self.kv_heads} KV heads")
        if not 0 <= self.window < 2**31:
            raise ValueError(f"its window, {self.window}, is invalid")
        _require(_has_heads(queries, self.heads, self.head_size))


@dataclass(frozen=True, eq=False)
class Experts:
    """A weight has all experts' rows, each expert's starting a panel. A bias is [count, rows]."""

    gate_up: Linear
    down: Linear
    count: int
    per_token: int
    hidden_size: int
    activation: Activation

    def check(self) -> None:
        for stack, rows in ((self.gate_up, 2 * self.down.columns), (self.down, self.hidden_size)):
            _require(stack.rows >= (self.count - 1) * padded_rows(rows) + rows, "experts")
            _require(stack.bias is None or stack.bias.shape == (self.count, rows), "experts")
        _require(self.gate_up.columns == self.hidden_size, "experts")
        _require(0 < self.per_token <= self.count, "experts")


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
        _require(_is_plain(self.destination, self.table.columns), "embeddings")
        _require(self.scale is None or self.scale.numel() == 1, "embeddings")


@dataclass(frozen=True, eq=False)
class Project(Op):
    """The outputs of the weights lie side by side."""

    source: Slice
    norm: Norm | None
    weights: tuple[Linear, ...]
    destination: Slice
    accumulate: bool = False

    def check(self) -> None:
        _require(self.source.count == self.destination.count == 1)
        _require(0 < len(self.weights) <= structs.MAX_MATRICES)
        _require(_take_and_give(self.weights, self.source.size, self.destination.size))
        _require(_normalizes(self.norm, self.source.size), "norms")


@dataclass(frozen=True, eq=False)
class FloatProject(Op):
    """For small weights that stay in float, such as a router's."""

    source: Slice
    weight: torch.Tensor
    destination: Slice

    def check(self) -> None:
        _require(self.source.count == self.destination.count == 1)
        _require(self.weight.shape == (self.destination.size, self.source.size))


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
        _require(self.source.count == self.destination.count == 1)
        _require([each.rows for each in self.gate_up] in ([2 * width], [width, width]))
        _require(_take_and_give(self.gate_up, self.source.size, 2 * width))
        _require(_take_and_give((self.down,), width, self.destination.size))
        _require(_normalizes(self.norm, self.source.size), "norms")


@dataclass(frozen=True, eq=False)
class Normalize(Op):
    """Each head by itself, and then times the SiLU of `gate`."""

    source: Slice
    norm: Norm
    gate: Slice | None
    destination: Slice
    accumulate: bool = False

    def check(self) -> None:
        count, size = self.source.count, self.source.size
        _require(_has_heads(self.gate, count, size) and _has_heads(self.destination, count, size))
        _require(_normalizes(self.norm, size) and not (self.gate and self.accumulate), "norms")


@dataclass(frozen=True, eq=False)
class AddGated(Op):
    """Adds `source`, times the sigmoid of one column."""

    source: Slice
    gate: Slice
    destination: Slice

    def check(self) -> None:
        _require(_is_plain(self.gate, 1) and self.source.count == 1)
        _require(_is_plain(self.destination, self.source.size))


@dataclass(frozen=True, eq=False)
class WriteKV(Op):
    """Normalizes and turns queries and keys in place, and caches keys and values."""

    queries: Slice
    keys: Slice
    values: Slice
    query_norm: Norm | None
    key_norm: Norm | None
    rotary_table: int  # -1: none
    rotary_interleaved: bool  # pairs are (2i, 2i + 1) instead of (i, i + size / 2)
    attention: Attention

    def check(self) -> None:
        count, size = self.attention.kv_heads, self.attention.head_size
        self.attention.check(self.queries)
        _require(_has_heads(self.keys, count, size) and _has_heads(self.values, count, size))
        _require(_normalizes(self.query_norm, size) and _normalizes(self.key_norm, size), "norms")


@dataclass(frozen=True, eq=False)
class Attend(Op):
    """Causal attention over the cache, times the sigmoid of `gate`."""

    queries: Slice
    gate: Slice | None
    attention: Attention
    destination: Slice

    def check(self) -> None:
        count, size = self.attention.heads, self.attention.head_size
        self.attention.check(self.queries)
        _require(_has_heads(self.gate, count, size) and _has_heads(self.destination, count, size))


def _require_head_sizes(*heads: Slice) -> None:
    for size in (each.size for each in heads):
        if size % 16 or not 0 < size <= structs.MAX_HEAD_SIZE:
            most = structs.MAX_HEAD_SIZE
            raise ValueError(f"its head size, {size}, is not a multiple of 16 up to {most}")


@dataclass(frozen=True, eq=False)
class Conv(Op):
    """A causal convolution of each channel, then SiLU. The sources' heads are the channels."""

    sources: tuple[Slice, ...]
    weight: torch.Tensor  # [channels, 1, taps]
    store: RecurrentPlace
    destination: Slice

    taps = property(lambda self: self.weight.shape[-1])

    def check(self) -> None:
        channels = sum(source.width for source in self.sources)
        _require_head_sizes(*self.sources)
        if not 0 < self.taps <= structs.MAX_TAPS:
            raise ValueError(f"its convolution has more than {structs.MAX_TAPS} taps")
        _require(0 < len(self.sources) <= 3 and _is_plain(self.destination, channels))
        _require(self.weight.shape == (channels, 1, self.taps), "convolutions")
        _require(self.store.spec == ConvHistory(channels, self.taps), "convolutions")


@dataclass(frozen=True, eq=False)
class DeltaRule(Op):
    """The gated delta rule. Each key head serves a run of value heads."""

    queries: Slice
    keys: Slice
    values: Slice
    beta: Slice  # before its sigmoid
    time_step: Slice  # the decay is exp(-exp(log_rate) * softplus(time_step + time_step_bias))
    log_rate: torch.Tensor
    time_step_bias: torch.Tensor
    store: RecurrentPlace
    destination: Slice

    def check(self) -> None:
        keys, heads, size = self.keys, self.values.count, self.values.size
        _require_head_sizes(keys, self.values)
        _require(_has_heads(self.queries, keys.count, keys.size) and heads % keys.count == 0)
        _require(_has_heads(self.beta, heads, 1) and _has_heads(self.time_step, heads, 1))
        _require(_has_heads(self.destination, heads, size))
        _require(self.log_rate.shape == self.time_step_bias.shape == (heads,), "decays")
        _require(self.store.spec == DeltaState(heads, keys.size, size), "states")


@dataclass(frozen=True, eq=False)
class Route(Op):
    """The top of a softmax. `routing` gets the experts' shares and then their numbers."""

    scores: Slice  # overwritten
    renormalize: bool
    routing: Slice

    def check(self) -> None:
        _require(self.scores.count == self.routing.count == 1, "experts")
        _require(self.routing.size in range(2, 2 * self.scores.size + 1, 2), "experts")


@dataclass(frozen=True, eq=False)
class RoutedExperts(Op):
    """It must follow the Route that writes its `routing`."""

    source: Slice
    routing: Slice
    experts: Experts
    destination: Slice
    accumulate: bool = False

    def check(self) -> None:
        size = self.experts.hidden_size
        self.experts.check()
        _require(_is_plain(self.source, size) and _is_plain(self.destination, size), "experts")
        _require(_is_plain(self.routing, 2 * self.experts.per_token), "experts")


@dataclass(frozen=True, eq=False)
class Select(Op):
    """Drops the tokens that need no logits. No later op may write to a store."""

    buffers: int  # so many, from the first, are in use

    def check(self) -> None:
        _require(self.buffers > 0, "buffers")
