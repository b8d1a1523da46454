"""The memory of all caches: those in use, and finished ones whose prefixes may come again."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import cached_property, lru_cache

from ..devices.memory import free_bytes
from ..generation.images import NO_IMAGES, PromptImages
from ..generation.loop import read_prompts
from ..generation.mtp import mtp_layer_of
from ..generation.mtp_cache import mtp_cache_of
from ..generation.mtp_drafter import mtp_cache_size
from ..generation.runner import runner_for
from ..generation.runtime import LanguageModel, runtime_of
from ..generation.stream import Stream
from ..kernels.structs import PAGE_TOKENS
from ..nn.stock_state import StockState
from ..quantize.memory_check import available_bytes
from ..replies.fingerprint import fingerprint
from ..replies.prefix_cache import ChatCache, cache_for_prompt
from .prompt_files import PromptFiles
from .prompt_store import PromptStore

_MOST_IDLE = 64


def _by_page(nbytes: Callable[[int], int]) -> Callable[[int], int]:
    of_pages = lru_cache(1024)(lambda pages: nbytes(pages * PAGE_TOKENS))
    return lambda tokens: of_pages(-(-tokens // PAGE_TOKENS))


def _default_budget(model: LanguageModel) -> int:
    """Caches lie where their layers do."""
    if (planned := runtime_of(model).cache_bytes) is not None:
        return planned
    free = free_bytes(model.device)
    return available_bytes() // 4 if free is None else free // 2


class CachePool:
    """Memory that caches share is counted for each of them, to be on the safe side."""

    def __init__(
        self, model: LanguageModel, budget: int | None, files: PromptFiles | None = None
    ) -> None:
        self._model, self._identity = model, fingerprint(model)
        sample = self.new_cache()
        if isinstance(sample.state, StockState):
            runner = runner_for(model, sample)
            read_prompts(runner, [Stream(runner, sample, sample.state, [0] * PAGE_TOKENS)])
        self._model_bytes = _by_page(sample.state.nbytes)
        self.budget = _default_budget(model) if budget is None else budget
        if budget is None and (ranks := runtime_of(model).ranks):
            self.budget = ranks.agreed("a cache budget", self.budget // ranks.size)
        if self.bytes_for(1) > self.budget:
            raise ValueError(
                f"A cache budget of {self.budget} bytes is too small for this model. Give at least "
                f"{self.bytes_for(1)}, which holds {PAGE_TOKENS} tokens."
            )
        self._idle: list[ChatCache] = []  # the least recently used first
        self.idle_bytes = 0
        self._store = None if files is None else PromptStore(model, sample, files)

    @cached_property
    def _mtp_bytes(self) -> Callable[[int], int]:
        return _by_page(mtp_cache_size(self._model))

    def bytes_for(self, tokens: int) -> int:
        """Of a cache with so many tokens, no snapshots and no MTP cache."""
        return self._model_bytes(tokens)

    def mtp_bytes_for(self, prompt: int, chunk: int) -> int:
        """The most that an MTP cache takes while it follows a prompt in chunks."""
        unread = min(prompt, chunk) + PAGE_TOKENS
        return self._mtp_bytes(prompt) + 4 * unread * mtp_layer_of(self._model).hidden_width

    def bytes_of(self, cache: ChatCache, tokens: int, with_snapshots: bool = True) -> int:
        """When it has grown to so many tokens."""
        total = self.bytes_for(tokens) + (cache.state.snapshot_bytes() if with_snapshots else 0)
        mtp = mtp_cache_of(cache)
        return total if mtp is None else total + self._mtp_bytes(tokens) + mtp.unread.nbytes

    def longest_text(self, most: int) -> int:
        """That fits the budget by itself."""
        return bisect_right(range(1, most + 1), self.budget, key=self.bytes_for)

    def _idle_bytes_of(self, idle: ChatCache) -> int:
        return self.bytes_of(idle, len(idle.token_ids))

    def new_cache(self) -> ChatCache:
        return ChatCache(self._model, self._identity)

    def follow_model(self) -> bool:
        """Forgets every prefix if the model has changed, and says so. No cache may be in use."""
        before, self._identity = self._identity, fingerprint(self._model)
        if self._identity != before:
            self._idle, self.idle_bytes = [], 0
            if self._store is not None:
                self._store = PromptStore(self._model, self.new_cache(), self._store.files)
        return self._identity != before

    def cache_for(
        self, tokens: list[int], in_use: Iterable[ChatCache], images: PromptImages = NO_IMAGES
    ) -> ChatCache:
        """A cache with the longest prefix of `tokens` that any other can go back to."""

        def usefulness(other: ChatCache) -> tuple[int, int]:
            matched = other.matching_length(tokens, images)
            return other.state.reachable(matched), matched

        best = max([*in_use, *self._idle], key=usefulness, default=None)
        if any(cache is best for cache in self._idle):
            self._idle.sort(key=lambda cache: cache is best)
        return cache_for_prompt(self._model, tokens, best, self._identity, images=images)

    def is_on_disk(
        self, tokens: list[int], in_use: Iterable[ChatCache], images: PromptImages
    ) -> bool:
        """Whether files hold a prefix that is enough longer than any in memory."""
        if self._store is None:
            return False
        caches = (*in_use, *self._idle)
        held = (each.state.reachable(each.matching_length(tokens, images)) for each in caches)
        return self._store.has_more(tokens, images, max(held, default=0))

    def fetch(self, tokens: list[int], images: PromptImages) -> Future[ChatCache | None]:
        """Reads that prefix in the background. Give the result to `keep`."""
        assert self._store is not None
        return self._store.fetch(tokens, images, self.new_cache())

    def save(self, cache: ChatCache) -> None:
        """To disk, in the background."""
        if self._store is not None:
            self._store.save(cache)

    def keep(self, cache: ChatCache) -> None:
        held = cache.token_ids
        others = [old for old in self._idle if old.token_ids != held[: len(old.token_ids)]]
        self._idle = [*others, cache][-_MOST_IDLE:]
        self.idle_bytes = sum(map(self._idle_bytes_of, self._idle))

    def leave_room(self, nbytes: int) -> None:
        while self._idle and self.idle_bytes + nbytes > self.budget:
            self.idle_bytes -= self._idle_bytes_of(self._idle.pop(0))
