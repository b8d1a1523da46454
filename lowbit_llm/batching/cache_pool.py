"""The memory of all caches: those in use, and finished ones whose prefixes may come again."""

from collections.abc import Iterable
from typing import Any

import torch

from ..chat.fingerprint import fingerprint
from ..chat.prefix_cache import ChatCache, cache_for_prompt
from ..chat.token_stream import RecordingStepper
from ..generation.drafters import common_length
from ..kernels.structs import PAGE_TOKENS
from ..nn.cache import PagedLayer
from ..quantize.memory_check import available_bytes

_MOST_IDLE = 64


def in_pages(tokens: int) -> int:
    return tokens + -tokens % PAGE_TOKENS


def _tensor_bytes(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_tensor_bytes, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, torch.Tensor) else 0


def _token_bytes(model: Any, cache: ChatCache) -> int:
    """Other layers than pages show their size only when they hold something."""
    if not all(isinstance(layer, PagedLayer) for layer in cache.layers):
        RecordingStepper(model, cache).feed(torch.zeros(1, PAGE_TOKENS, dtype=torch.long))
    total = sum(
        layer.store.shape.nbytes * (layer.index == 0)
        if isinstance(layer, PagedLayer)
        else _tensor_bytes(vars(layer))
        for layer in cache.layers
    )
    return max(1, total // PAGE_TOKENS)


class CachePool:
    """Counts in tokens. Shared pages are counted for each cache, to be on the safe side."""

    def __init__(self, model: Any, budget: int | None) -> None:
        self._model, self._identity = model, fingerprint(model)
        self.token_bytes = _token_bytes(model, self.new_cache())
        budget = available_bytes() // 4 if budget is None else budget
        self.capacity = budget // self.token_bytes // PAGE_TOKENS * PAGE_TOKENS
        if not self.capacity:
            raise ValueError(
                f"A cache budget of {budget} bytes is too small for this model. Give at least "
                f"{self.token_bytes * PAGE_TOKENS}, which holds {PAGE_TOKENS} tokens."
            )
        self._idle: list[ChatCache] = []  # the least recently used first
        self.idle_tokens = 0

    def new_cache(self) -> ChatCache:
        return ChatCache(self._model, self._identity)

    def follow_model(self) -> bool:
        """Forgets every prefix if the model has changed, and says so. No cache may be in use."""
        before, self._identity = self._identity, fingerprint(self._model)
        if self._identity != before:
            self._idle, self.idle_tokens = [], 0
        return self._identity != before

    def cache_for(self, tokens: list[int], in_use: Iterable[ChatCache]) -> ChatCache:
        """A cache with the longest prefix of `tokens` that any other has."""
        caches = [*in_use, *self._idle]
        best = max(caches, key=lambda cache: common_length(cache.token_ids, tokens), default=None)
        if any(cache is best for cache in self._idle):
            self._idle.sort(key=lambda cache: cache is best)
        return cache_for_prompt(self._model, tokens, best, self._identity)

    def keep(self, cache: ChatCache) -> None:
        held = cache.token_ids
        others = [old for old in self._idle if old.token_ids != held[: len(old.token_ids)]]
        self._idle = [*others, cache][-_MOST_IDLE:]
        self.idle_tokens = sum(in_pages(len(each.token_ids)) for each in self._idle)

    def leave_room(self, tokens: int) -> None:
        while self._idle and self.idle_tokens + tokens > self.capacity:
            self.idle_tokens -= in_pages(len(self._idle.pop(0).token_ids))
