"""A ChatCache as JSON and named tensors, for saved chats and the prompt cache on disk."""

import copy
from typing import Any

import torch

from ..generation.images import EncodedImage, PlacedImage, PromptImages
from ..generation.mtp_cache import store_mtp_cache
from ..nn.batch_view import BatchView
from ..nn.cache import PagedLayer, PagedOnFirstUse
from ..nn.stock_state import StockState, holds_nothing
from ..state.stored import Tensors, restore_state, store_state
from .fingerprint import checksums, digest
from .prefix_cache import ChatCache


def checksum_of(record: object, tensors: Tensors) -> str:
    """Covers the JSON, and the name, type, shape and bytes of every tensor."""
    names = sorted(tensors)
    kinds = [(name, tensors[name].dtype, tuple(tensors[name].shape)) for name in names]
    return digest([record, kinds, checksums(tensors[name].cpu() for name in names)])


def can_store(cache: ChatCache) -> bool:
    """Recurrent layers that are not fused keep their state in transformers' own ways."""
    return not (isinstance(cache.state, StockState) and cache.state.is_recurrent)


def store_cache(cache: ChatCache) -> tuple[dict[str, Any], Tensors]:
    """Its layout, which is JSON, and its tensors. `restore_cache` is the inverse."""
    tokens = len(cache.token_ids)
    tensors, states = {"token_ids": torch.tensor(cache.token_ids)}, {}
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, BatchView):
            if layer.index == 0:
                row = copy.deepcopy(layer.batch.rows[0])
                row.rewind(tokens)  # an interrupted step may have gone further
                states[str(index)] = store_state(row, str(index), tensors)
        elif not holds_nothing(layer):
            tensors[f"{index}.keys"] = layer.keys[:, :, :tokens].contiguous()
            tensors[f"{index}.values"] = layer.values[:, :, :tokens].contiguous()
    layout = {"states": states, "past_rope_boundary": cache.state.is_past_rope_boundary}
    images = []
    for places, image in cache.images.placed:
        images.append({"places": places, "key": image.key, "text": image.text, "grid": image.grid})
        tensors[f"features.{image.key}"] = image.rows
    return layout | {"images": images, "mtp": store_mtp_cache(cache, tensors)}, tensors


def restore_cache(cache: ChatCache, layout: dict[str, Any], tensors: Tensors) -> ChatCache:
    tokens = tensors["token_ids"].tolist()
    for index, layer in enumerate(cache.layers):
        if record := layout["states"].get(str(index)):
            if isinstance(layer, PagedOnFirstUse):
                kv_heads, head_size = record["page_shapes"][0][1:3]
                layer = cache.layers[index] = PagedLayer.alone(kv_heads, head_size, layer.format)
            layer.batch.require_batch(1)
            restore_state(layer.batch.rows[0], record, tensors)
            tokens = tokens[: record["length"]]
        elif not isinstance(layer, BatchView) and not holds_nothing(layer):
            layer.update(tensors[f"{index}.keys"], tensors[f"{index}.values"])
    cache.state.tokens, cache.state.is_past_rope_boundary = tokens, layout["past_rope_boundary"]
    placed, encoded = [], dict[str, EncodedImage]()
    for each in layout.get("images", ()):
        image = EncodedImage(
            tensors[f"features.{each['key']}"], each["key"], each["text"], each["grid"]
        )
        placed.append(PlacedImage(each["places"], encoded.setdefault(image.key, image)))
    cache.images = PromptImages(placed)
    return cache
