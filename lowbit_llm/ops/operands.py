"""What ops are made of: columns of buffers, weights, norms, and descriptions of stores."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ..formats import PackedWeight
from ..kernels.experts import padded_rows
from ..kernels.structs import Activation, NormKind
from ..state.layout import KV, KVPlace


def require(fits: object, what: str = "projections") -> None:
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
        require(self.count == 1 and size > 0 and self.size % size == 0)
        return replace(self, size=size, count=self.size // size, stride=size)

    def split(self, *widths: int) -> list["Slice"]:
        require(self.count == 1 and sum(widths) == self.size)
        return [
            Slice(self.buffer, self.offset + sum(widths[:index]), width)
            for index, width in enumerate(widths)
        ]

    def split_each(self, groups: int, *parts: tuple[int, int]) -> list["Slice"]:
        """For columns in which each of `groups` holds these parts: so many heads of such a size."""
        stride = sum(run * size for run, size in parts)
        require(self.count == 1 and groups * stride == self.size)
        firsts = replace(self, size=stride).split(*(run * size for run, size in parts))
        return [
            Slice(self.buffer, first.offset, size, groups * run, run, stride)
            for first, (run, size) in zip(firsts, parts, strict=True)
        ]

    def within_heads(self, *sizes: int) -> list["Slice"]:
        """These parts of each head."""
        require(self.run == 1 and sum(sizes) == self.size)
        parts = Slice(self.buffer, self.offset, self.size).split(*sizes)
        return [replace(self, offset=part.offset, size=part.size) for part in parts]


def is_plain(columns: Slice, width: int) -> bool:
    return (columns.count, columns.size) == (1, width)


def has_heads(heads: Slice | None, count: int, size: int) -> bool:
    return heads is None or (heads.count, heads.size) == (count, size)


@dataclass(frozen=True, eq=False)
class Linear:
    name: str  # of its module, within the layer
    rows: int
    columns: int
    weight: PackedWeight | None  # None while the model is still to be converted
    bias: torch.Tensor | None = None
    lora: tuple[torch.Tensor, torch.Tensor] | None = None  # down and up
    lora_peak: float | None = None  # for some of a weight's rows: the largest |up| of them all


def take_and_give(weights: tuple[Linear, ...], inputs: int, outputs: int) -> bool:
    return (
        all(each.columns == inputs for each in weights)
        and all(each.bias is None or each.bias.shape == (each.rows,) for each in weights)
        and sum(each.rows for each in weights) == outputs
    )


@dataclass(frozen=True, eq=False)
class Norm:
    """It multiplies by `weight + weight_offset`. Heads share the weights, or each has its own."""

    weight: torch.Tensor | None
    epsilon: float
    weight_offset: float = 0.0
    bias: torch.Tensor | None = None
    kind: NormKind = NormKind.RMS

    width = property(lambda self: 0 if self.weight is None else self.weight.numel())


def normalizes(norm: Norm | None, heads: Slice | None) -> bool:
    if norm is None or norm.weight is None:
        return norm is None or norm.bias is None
    fits = heads is not None and norm.width in (heads.size, heads.width)
    return fits and (norm.bias is None or norm.bias.shape == norm.weight.shape)


@dataclass(frozen=True)
class Attention:
    store: KVPlace
    heads: int
    scale: float
    soft_cap: float = 0.0  # 0: none
    is_chunked: bool = False  # a window starts at a multiple of its length
    sees_whole_span: bool = False  # an image's tokens see each other even behind the window

    @property
    def spec(self) -> KV:
        return self.store.spec

    kv_heads = property(lambda self: self.spec.kv_heads)
    head_size = property(lambda self: self.spec.head_size)
    value_size = property(lambda self: self.spec.value_size or self.spec.head_size)
    window = property(lambda self: self.spec.window)
    keys_by_token = property(lambda self: self.spec.keys_by_token)
    int8_cache = property(lambda self: self.store.shape.int8)
    packed_bits = property(lambda self: self.store.shape.packed_bits)
    pool = property(lambda self: self.store.pool_on_device)
    cache_layer = property(lambda self: self.store.index_in_pool)

    def check(self, queries: Slice | None) -> None:
        if self.heads <= 0 or self.kv_heads <= 0 or self.heads % self.kv_heads:
            raise ValueError(f"its {self.heads} heads do not divide among {self.kv_heads} KV heads")
        if not 0 <= self.window < 2**31:
            raise ValueError(f"its window, {self.window}, is invalid")
        if self.soft_cap and self.keys_by_token:
            raise ValueError("its latent or sparse attention has a soft cap")
        require(has_heads(queries, self.heads, self.head_size) and not self.spec.index_run)


@dataclass(frozen=True, eq=False)
class Experts:
    """A weight has all experts' rows, each expert's starting a panel. A bias is [count, rows]."""

    gate_up: Linear
    down: Linear
    count: int
    per_token: int
    hidden_size: int
    activation: Activation
    has_up: bool = True
    scales_input: bool = False  # an expert's share multiplies its input instead of its output

    @property
    def wide_rows(self) -> int:
        return (1 + self.has_up) * self.down.columns

    def check(self) -> None:
        for stack, rows in ((self.gate_up, self.wide_rows), (self.down, self.hidden_size)):
            require(stack.rows >= (self.count - 1) * padded_rows(rows) + rows, "experts")
            require(stack.bias is None or stack.bias.shape == (self.count, rows), "experts")
        require(self.gate_up.columns == self.hidden_size, "experts")
        require(0 < self.per_token <= self.count, "experts")


class ExpertShare(NamedTuple):
    """This rank computes the experts [first, end), and gets the others' outputs over the link."""

    link: Any  # a structs.Link
    first: int
    end: int


class Part(NamedTuple):
    """Columns of a buffer that one rank has computed."""

    buffer: int
    offset: int
    size: int
    rank: int
