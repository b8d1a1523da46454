"""One model's prompts on disk. docs/formats.md describes the files.

A `.prompt` file is a cache at one length. The pages of its full-attention layers lie in `.pages`
files, a block of tokens each, which are named for the text up to their end. So prompts with a
common prefix share them, and a turn of a chat writes only what it has added.
"""

import copy
import hashlib
import logging
from bisect import bisect_left
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from ..generation.images import NO_IMAGES, PromptImages
from ..generation.mtp_cache import drop_mtp_cache
from ..generation.rope import rope_boundary
from ..generation.runtime import LanguageModel
from ..kernels.structs import PAGE_TOKENS
from ..replies.fingerprint import digest
from ..replies.prefix_cache import ChatCache
from ..replies.stored_cache import can_store, restore_cache, store_cache
from ..state.program_state import ProgramState
from ..state.stored import Tensors
from .background import in_background
from .prompt_files import DAMAGE, VERSION, Contents, PromptFiles

logger = logging.getLogger("lowbit_llm.batching")

BLOCK_TOKENS = 256  # a shorter text is not saved
_BLOCK_PAGES = BLOCK_TOKENS // PAGE_TOKENS
# A file is written or read only if that saves so many tokens.
_LEAST_GAIN = 64


def _as_array(tokens: list[int]) -> np.ndarray:
    return np.array(tokens, dtype="<i4")


def _name(scope: str, tokens: np.ndarray, kind: str) -> str:
    return f"{scope}-{hashlib.sha256(tokens.data).hexdigest()[:32]}.{kind}"


class _Saved(NamedTuple):
    """What the index knows of a `.prompt` file."""

    tokens: np.ndarray
    earliest: int  # the shortest length that it can be cut to
    blocks: int

    def reach(self, tokens: np.ndarray) -> int:
        """How many of these tokens it can supply."""
        count = min(len(tokens), len(self.tokens))
        differ = np.flatnonzero(tokens[:count] != self.tokens[:count])
        shared = int(differ[0]) if len(differ) else count
        return shared if shared >= self.earliest else 0

    def block_names(self, scope: str, length: int) -> list[str]:
        """Of the blocks that hold any of the first `length` tokens."""
        count = min(self.blocks, -(-length // BLOCK_TOKENS))
        return [_name(scope, self.tokens[: (i + 1) * BLOCK_TOKENS], "pages") for i in range(count)]


def _page_lists(layout: dict[str, Any]) -> Iterator[tuple[str, str, list[Any]]]:
    """Each pool's layer, number and page names."""
    for layer, state in layout["states"].items():
        for pool, names in state["pages"].items():
            yield layer, pool, names


def _files_of(cache: ChatCache, scope: str) -> dict[str, Contents]:
    """The blocks in order, and then the `.prompt` file."""
    (layout, tensors), tokens = store_cache(cache), _as_array(cache.token_ids)
    earliest = 1 + bisect_left(
        range(1, len(tokens)), True, key=lambda length: cache.state.reachable(length) == length
    )
    shared = [
        (f"{layer}.{pool}", names)
        for layer, pool, names in _page_lists(layout)
        if int(pool) not in cache.layers[int(layer)].batch.rows[0].windows
    ]
    saved = _Saved(tokens, earliest, len(tokens) // BLOCK_TOKENS if shared else 0)
    files: dict[str, Contents] = {}
    for block, name in enumerate(saved.block_names(scope, len(tokens))):
        files[name] = {}, {}
        for prefix, names in shared:
            for page in range(block * _BLOCK_PAGES, (block + 1) * _BLOCK_PAGES):
                files[name][1][f"{prefix}.{page}"] = tensors.pop(names[page])
                names[page] = f"{prefix}.{page}"
    record = {"layout": layout, "earliest": earliest, "blocks": saved.blocks}
    return files | {_name(scope, tokens, "prompt"): (record, tensors)}


def _restored(cache: ChatCache, layout: dict[str, Any], tensors: Tensors, length: int) -> ChatCache:
    if not cache.state.is_recurrent:
        for _, _, names in _page_lists(layout):
            del names[-(-length // PAGE_TOKENS) :]
        for state in layout["states"].values():
            state["length"] = length
    restore_cache(cache, layout, tensors).state.rewind(length)
    return cache


class PromptStore:
    """The scheduler's thread calls it. Files are read and written on others."""

    def __init__(self, model: LanguageModel, sample: ChatCache, files: PromptFiles) -> None:
        """`sample` is any cache of the model."""
        self.files, self._identity = files, sample.fingerprint
        self._boundary, _ = rope_boundary(model.config)
        self._index: dict[str, _Saved] = {}
        self._is_on = can_store(sample) and not self._identity.hooks
        if not self._is_on:
            cause = "a hook or its own forward" if can_store(sample) else "unfused recurrent layers"
            logger.warning("This model has %s, so its prompts are not saved to disk.", cause)
        self._saved_prompts(self._scope(False))

    def _scope(self, is_past_rope_boundary: bool) -> str:
        """All that the cached numbers depend on, but for the tokens."""
        return digest([VERSION, self._identity, is_past_rope_boundary])[:16]

    def _saved_prompts(self, scope: str) -> dict[str, _Saved]:
        """Other processes add and evict files too, so the folder is listed every time."""
        known, index = self._index, {}
        for name in self.files.names():
            if name in known:
                index[name] = known[name]
            elif name.startswith(scope) and name.endswith(".prompt"):
                try:
                    record, tensors = self.files.read(name, only=["token_ids"])
                    tokens = _as_array(tensors["token_ids"].tolist())
                    if name != _name(scope, tokens, "prompt"):
                        raise ValueError("its tokens do not match its name")
                    index[name] = _Saved(tokens, int(record["earliest"]), int(record["blocks"]))
                except (*DAMAGE, OverflowError) as error:
                    self.files.drop(name, error)
        self._index = index
        return {name: saved for name, saved in index.items() if name.startswith(scope)}

    def _by_reach(self, scope: str, tokens: np.ndarray) -> list[tuple[int, str, _Saved]]:
        """The files that can supply a block or more of these tokens, the most first."""
        found = [(each.reach(tokens), n, each) for n, each in self._saved_prompts(scope).items()]
        useful = (each for each in found if each[0] >= BLOCK_TOKENS)
        return sorted(useful, key=lambda each: each[:2], reverse=True)

    def _wanted(self, prompt: list[int], images: PromptImages) -> tuple[str, np.ndarray]:
        """The scope, and the tokens before the first image and the last token."""
        length = images.shared_length(NO_IMAGES, len(prompt) - 1)
        return self._scope(len(prompt) > self._boundary), _as_array(prompt[:length])

    def has_more(self, prompt: list[int], images: PromptImages, in_memory: int) -> bool:
        if not self._is_on or len(prompt) <= max(BLOCK_TOKENS, in_memory + _LEAST_GAIN):
            return False
        found = self._by_reach(*self._wanted(prompt, images))
        return bool(found) and found[0][0] >= in_memory + _LEAST_GAIN

    def fetch(
        self, prompt: list[int], images: PromptImages, empty: ChatCache
    ) -> Future[ChatCache | None]:
        """The longest prefix whose files are whole, if there is one."""
        scope, tokens = self._wanted(prompt, images)

        def read() -> ChatCache | None:
            for reach, name, saved in self._by_reach(scope, tokens):
                # A recurrent state is restored whole, and then takes back its last few tokens.
                needed = len(saved.tokens) if empty.state.is_recurrent else reach
                blocks, reading = saved.block_names(scope, needed), name
                try:
                    record, tensors = self.files.read(name)
                    for reading in blocks:
                        tensors |= self.files.read(reading)[1]
                    reading = name
                    cache = _restored(copy.deepcopy(empty), record["layout"], tensors, reach)
                except DAMAGE as error:
                    self.files.drop(reading, error)
                    self.files.drop(name)
                    continue
                self.files.touch([*blocks, name])
                return cache
            return None

        return in_background(read)

    def save(self, cache: ChatCache) -> None:
        length = cache.images.shared_length(NO_IMAGES, len(cache.token_ids))
        if self._is_on and length >= BLOCK_TOKENS:
            own = copy.deepcopy(cache)
            own.images = NO_IMAGES
            drop_mtp_cache(own)
            self.files.write_later(lambda: self._write(own, length))

    def _write(self, cache: ChatCache, end: int) -> None:
        """Sliding and recurrent layers cannot be cut short, so each snapshot gets a file too."""
        state, tokens = cache.state, _as_array(cache.token_ids)
        scope = self._scope(state.is_past_rope_boundary)
        marks = state.snapshots if isinstance(state, ProgramState) else {}
        for length in sorted({state.reachable(min(each, end)) for each in (*marks, end)}):
            if length < BLOCK_TOKENS:
                continue
            found = self._by_reach(scope, tokens[:length])
            if found and found[0][0] > length - _LEAST_GAIN:
                reach, name, saved = found[0]
                needed = [*saved.block_names(scope, reach), name]
                if set(needed) <= set(self.files.names()):
                    self.files.touch(needed)
                    continue
                self.files.drop(name)
            cut = copy.deepcopy(cache)
            cut.state.rewind(length)
            cut.state.drop_snapshots()
            self.files.write(files := _files_of(cut, scope))
            *_, (newest, (record, _)) = files.items()
            for reach, name, saved in found:
                is_covered = reach == len(saved.tokens) and saved.earliest >= record["earliest"]
                if is_covered and name != newest:
                    self.files.drop(name)
