"""Layers for transformers' DynamicCache that keep their state in a BatchState."""

from typing import Any

import torch
import torch.nn.functional as F
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
)

from ..kernels import attention as kernels
from ..kernels.pages import CacheFormat
from ..state.layout import KV, Layout
from .batch_state import BatchState
from .batch_view import BatchView
from .lazy import LazyTensor
from .recurrent_layer import RecurrentLayer

# By name, because older releases of transformers lack some.
_STOCK_LAYERS = {
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "DynamicCompressedLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "DummyLayer",
}


class CachedStates(LazyTensor):
    """Keys or values that stay in their pages if plain causal SDPA is all that reads them.

    Details: the BatchState, the layer, and 0 for keys or 1 for values.
    """

    write_error = "Cached keys and values cannot be changed in place. Assign to `keys` or `values`."

    def materialize(self) -> torch.Tensor:
        state, layer, field = self.details
        return state.read(layer, self.shape[2], field)  # type: ignore[no-any-return]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            output = _attend_in_pages(*args, **(kwargs or {}))
            if output is not None:
                return output
        return super().__torch_function__(func, types, args, kwargs)


def _attend_in_pages(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor | None:
    """SDPA by the native kernel, or None where the call means something else."""
    if not (isinstance(key, CachedStates) and isinstance(value, CachedStates)):
        return None
    (state, layer, _), (batch, heads, tokens, size), slots = key.details, query.shape, key.shape[2]
    applies = (
        (key.details, value.details) == ((state, layer, 0), (state, layer, 1))
        and attn_mask is None
        and dropout_p == 0
        and state.real is None
        and (tokens == slots if is_causal else tokens == 1)
        and batch == len(state.rows)
        and (enable_gqa or heads == key.shape[1])
        and query.dtype == torch.float32
        and not query.requires_grad
        and key.shape == value.shape
    )
    if not applies:
        return None
    queries = query.transpose(1, 2).reshape(-1, heads, size).contiguous()
    pasts, counts = [slots - tokens] * batch, [tokens] * batch
    scale = size**-0.5 if scale is None else scale
    place = state.layout.kv[layer]
    pages = [row.pools[place.pool] for row in state.rows]
    output = kernels.attend(pages, place.index_in_pool, pasts, counts, queries, scale)
    return output.view(batch, tokens, heads, size).transpose(1, 2)


class PagedLayer(BatchView, CacheLayerMixin):
    """One layer's keys and values, if it has any. `deepcopy` shares their pages."""

    @classmethod
    def alone(cls, kv_heads: int, head_size: int, format: CacheFormat) -> "PagedLayer":
        return cls(BatchState(Layout.of_one_layer(KV(kv_heads, head_size, 0), format)), 0)

    @property
    def keys(self) -> torch.Tensor | None:
        return self.batch.lend(self.index, 0)

    @keys.setter
    def keys(self, states: torch.Tensor) -> None:
        self.batch.replace(self.index, 0, states)

    @property
    def values(self) -> torch.Tensor | None:
        return self.batch.lend(self.index, 1)

    @values.setter
    def values(self, states: torch.Tensor) -> None:
        self.batch.replace(self.index, 1, states)

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        self.batch.require_batch(len(key_states))

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """For a layer on its own forward. States are [batch, kv_heads, tokens, head_size]."""
        batch, past = self.batch, self.get_seq_length()
        batch.append(self.index, key_states, value_states)

        def everything(field: int, new: torch.Tensor) -> torch.Tensor:
            if new.requires_grad or new.dtype != torch.float32 or not new.is_cpu:
                return torch.cat((batch.read(self.index, past, field).to(new), new), dim=2)
            shape = *new.shape[:2], past + new.shape[2], new.shape[3]
            return CachedStates(shape, batch, self.index, field)

        return everything(0, key_states), everything(1, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0


class PagedOnFirstUse(DynamicLayer):
    """For models outside the fused families, whose first keys tell whether pages can hold them."""

    def __init__(self, format: CacheFormat) -> None:
        super().__init__()
        self.format = format

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        paged = PagedLayer.alone(key_states.shape[1], key_states.shape[-1], self.format)
        alike = key_states.dim() == 4 and key_states.shape == value_states.shape
        layer: CacheLayerMixin
        if alike and paged.batch.layout.problem is None and key_states.is_cpu:
            layer = paged
        elif self.format != "float16":
            raise ValueError(
                f'kv_cache="{self.format}" cannot hold this model\'s keys of shape '
                f"{tuple(key_states.shape)}. Load the model without it."
            )
        else:
            layer = DynamicLayer()
        self.__class__, self.__dict__ = type(layer), vars(layer)
        return self.update(key_states, value_states, *args, **kwargs)


def is_plain_dynamic(cache: object) -> bool:
    """A subclass with an `update` of its own must see every key, so it keeps its layers."""
    if not isinstance(cache, DynamicCache):
        return False
    return type(cache).update is DynamicCache.update and not cache.offloading


def batch_of(cache: Cache) -> BatchState | None:
    """The BatchState that holds all of the cache's layers, if one does."""
    layers = getattr(cache, "layers", [])
    batch = layers[0].batch if layers and isinstance(layers[0], BatchView) else None
    is_shared = all(getattr(layer, "batch", None) is batch for layer in layers)
    return batch if batch and is_shared and batch.layout.depth == len(layers) else None


def _is_stock_and_empty(layer: Any) -> bool:
    is_filled = isinstance(layer, DynamicLayer) and layer.get_seq_length()
    return type(layer).__name__ in _STOCK_LAYERS and not is_filled


def adopt(cache: Cache, layout: Layout) -> BatchState | None:
    """The cache's BatchState. An empty DynamicCache is given one; other caches have none."""
    if (batch := batch_of(cache)) is not None:
        if batch.layout is not layout and batch.layout != layout:
            raise ValueError(
                f"This cache has other layers than the model needs: {[*batch.layout.pools]} and "
                f"not {[*layout.pools]}. Pass a cache that this model returned, or none."
            )
        return batch
    if not is_plain_dynamic(cache) or not all(map(_is_stock_and_empty, cache.layers)):
        return None
    batch = BatchState(layout)
    only_recurrent = layout.recurrent.keys() - layout.kv.keys()
    cache.layers = [
        (RecurrentLayer if index in only_recurrent else PagedLayer)(batch, index)
        for index in range(layout.depth)
    ]
    return batch


def disown(cache: Cache, config: Any, reason: str) -> None:
    """Undoes `adopt`, for layers whose own forwards cannot read our stores."""
    if (batch := batch_of(cache)) is None:
        return
    if batch.slots:
        raise ValueError(
            f"This call needs the layers' own forwards, because {reason}. They cannot read the "
            "cache that this model's fused layers have filled. Pass the whole text, without it."
        )
    cache.layers = DynamicCache(config=config).layers


def page_plain_layers(cache: Cache, format: CacheFormat) -> None:
    """Lets the full-attention layers of a new DynamicCache become paged."""
    cache.layers = [
        PagedOnFirstUse(format) if type(layer) is DynamicLayer else layer for layer in cache.layers
    ]
