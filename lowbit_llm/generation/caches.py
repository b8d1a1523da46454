"""Makes transformers' new caches keep their state as this model's runner wants it."""

from typing import Any

from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ..models.decoder import FusedDecoder
from ..nn.cache import adopt, is_plain_dynamic, page_plain_layers
from .runtime import LanguageModel, runtime_of


def use_pages(model: LanguageModel, cache: Any) -> None:
    """Gives a new DynamicCache our layers, if the model is optimized."""
    format = runtime_of(model).cache_format
    if format is None or not is_plain_dynamic(cache):
        return
    decoder = model.get_decoder()
    decoder = getattr(decoder, "model", decoder)  # Llama 4 gives the model with the head
    if isinstance(decoder, FusedDecoder) and (layout := decoder.own_layout()):
        adopt(cache, layout)
    elif (
        model.config.get_text_config(decoder=True)._attn_implementation == "sdpa"
        or format != "float16"
    ):
        page_plain_layers(cache, format)


def keep_whole_past(model: LanguageModel, cache: Cache) -> None:
    """For a new cache. transformers' sliding layers then keep all keys, so that it can rewind."""
    cache.layers = [
        DynamicLayer() if type(layer) is DynamicSlidingWindowLayer else layer
        for layer in cache.layers
    ]
    use_pages(model, cache)


def growing_cache(model: LanguageModel) -> Cache:
    cache = DynamicCache(config=model.config.get_text_config(decoder=True))
    keep_whole_past(model, cache)
    return cache
