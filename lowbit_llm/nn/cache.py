"""The KV cache: layers for transformers' DynamicCache that keep 16-bit or int8 pages."""

from typing import Any

import torch
import torch.nn.functional as F
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from ..kernels import attention as kernels
from ..kernels.pages import PageShape
from .kv_store import KVStore
from .lazy import LazyTensor


class CachedStates(LazyTensor):
    """Keys or values that stay in their pages if plain causal SDPA is all that reads them.

    Details: the store, the layer's place in it, and 0 for keys or 1 for values.
    """

    write_error = "Cached keys and values cannot be changed in place. Assign to `keys` or `values`."

    def materialize(self) -> torch.Tensor:
        store, layer, field = self.details
        return store.read(layer, self.shape[2], field)  # type: ignore[no-any-return]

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
    (store, layer, _), (batch, heads, tokens, size), slots = key.details, query.shape, key.shape[2]
    applies = (
        (key.details, value.details) == ((store, layer, 0), (store, layer, 1))
        and attn_mask is None
        and dropout_p == 0
        and store.real is None
        and (tokens == slots if is_causal else tokens == 1)
        and batch == len(store.rows)
        and (enable_gqa or heads == key.shape[1])
        and query.dtype == torch.float32
        and not query.requires_grad
    )
    if not applies:
        return None
    queries = query.transpose(1, 2).reshape(-1, heads, size).contiguous()
    pasts, counts = [slots - tokens] * batch, [tokens] * batch
    scale = size**-0.5 if scale is None else scale
    output = kernels.attend(store.rows, layer, pasts, counts, queries, scale)
    return output.view(batch, tokens, heads, size).transpose(1, 2)


class PagedLayer(CacheLayerMixin):
    """One layer of a KVStore. It grows page by page, and `deepcopy` shares the pages.

    Sliding-window layers keep their whole past too, so any cache can be cropped.
    """

    is_sliding = False
    is_croppable = True
    supports_early_init = False
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, store: KVStore, index: int) -> None:
        self.store, self.index, self.slots = store, index, 0

    @property
    def is_initialized(self) -> bool:
        return self.slots > 0

    @property
    def keys(self) -> torch.Tensor | None:
        return self.store.lend(self.index, self.slots, 0)

    @keys.setter
    def keys(self, states: torch.Tensor) -> None:
        self.store.replace(self.index, self.slots, 0, states)

    @property
    def values(self) -> torch.Tensor | None:
        return self.store.lend(self.index, self.slots, 1)

    @values.setter
    def values(self, states: torch.Tensor) -> None:
        self.store.replace(self.index, self.slots, 1, states)

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        self.store.require_batch(len(key_states))

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """For a layer on its own forward. States are [batch, kv_heads, tokens, head_size]."""
        store, past, end = self.store, self.slots, self.slots + key_states.shape[2]
        store.require_batch(len(key_states))
        store.write(self.index, past, key_states, value_states)
        self.slots = end

        def everything(field: int, new: torch.Tensor) -> torch.Tensor:
            if new.requires_grad or new.dtype != torch.float32:
                return torch.cat((store.read(self.index, past, field).to(new.dtype), new), dim=2)
            return CachedStates((*new.shape[:2], end, new.shape[3]), store, self.index, field)

        return everything(0, key_states), everything(1, value_states)

    def get_seq_length(self) -> int:
        return self.slots

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.slots + query_length, 0

    def get_max_length(self) -> int:
        return -1

    # A Cache calls each of the following on every layer; the first acts on the shared store.

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop(-n) removes n tokens; {tokens_to_remove} is not negative.")
        self.slots = max(0, self.slots + int(tokens_to_remove))
        if self.index == 0:
            self.store.truncate(self.slots)

    def reset(self) -> None:
        self.crop(-self.slots)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.index == 0 and self.slots:
            self.store.select(indices)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.store.rows)).repeat_interleave(repeats))


class PagedOnFirstUse(DynamicLayer):
    """For models outside the fused families, whose first keys tell whether pages can hold them."""

    def __init__(self, int8: bool) -> None:
        super().__init__()
        self.int8 = int8

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        shape = PageShape(1, key_states.shape[1], key_states.shape[-1], self.int8)
        alike = key_states.dim() == 4 and key_states.shape == value_states.shape
        layer: CacheLayerMixin
        if alike and shape.is_supported and key_states.is_cpu:
            layer = PagedLayer(KVStore(shape), 0)
        elif self.int8:
            raise ValueError(
                f'kv_cache="int8" cannot hold this model\'s keys of shape '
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


def adopt(cache: Cache, shape: PageShape) -> KVStore | None:
    """The cache's store. An empty DynamicCache is given one; other caches have none."""
    layers = getattr(cache, "layers", [])
    if layers and isinstance(layers[0], PagedLayer) and layers[0].store.shape.layers == len(layers):
        store = layers[0].store
        if store.shape != shape:
            raise ValueError(
                f"This cache holds {store.shape} and the model needs {shape}. "
                "Pass a cache that this model returned, or none."
            )
        shared = all(getattr(layer, "store", None) is store for layer in layers)
        return store if shared else None
    plain = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
    if not is_plain_dynamic(cache) or not plain or cache.get_seq_length():
        return None
    store = KVStore(shape)
    cache.layers = [PagedLayer(store, index) for index in range(shape.layers)]
    return store


def holds_every_token(cache: Cache) -> bool:
    """Whether all layers keep keys and values token by token, as opposed to a running state."""
    return all(type(layer) in (PagedLayer, PagedOnFirstUse, DynamicLayer) for layer in cache.layers)


def page_plain_layers(cache: Cache, int8: bool) -> None:
    """Lets the full-attention layers of a new DynamicCache become paged."""
    cache.layers = [
        PagedOnFirstUse(int8) if type(layer) is DynamicLayer else layer for layer in cache.layers
    ]
