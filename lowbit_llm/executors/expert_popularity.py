"""Decides which of a layer's experts a device should hold, from the router's recent choices."""

from collections.abc import Sequence

import numpy as np

_HALF_LIFE_TOKENS = 512
# A longer piece of one sequence is part of a prompt. Prompts, however long, together count as only
# a few tokens. That is enough to warm an empty cache, and too little to flush a warm one.
_LONGEST_DRAFT, _PROMPT_TOKENS = 16, 32
_TOKENS_BETWEEN_SWAPS = 8
# An upload takes as long as several misses, so a newcomer must be clearly more popular.
_LEAD_FACTOR, _LEAD_CHOICES = 1.5, 1.0
CHOICES_PER_SWAP = 32


class Popularity:
    """It never asks for more swaps than `capacity`, and one for every CHOICES_PER_SWAP choices."""

    def __init__(self, experts: int, capacity: int) -> None:
        self._in_replies, self._in_prompts = np.zeros(experts), np.zeros(experts)
        self._capacity, self._credit = capacity, float(capacity)
        self._new_tokens = 0

    def note(self, chosen: np.ndarray, lengths: Sequence[int]) -> None:
        """`chosen` is [tokens, per token], for pieces of sequences with these lengths."""
        count, self._new_tokens = len(self._in_replies), self._new_tokens + len(chosen)
        if max(lengths) > _LONGEST_DRAFT:
            is_prompt = np.repeat(np.greater(lengths, _LONGEST_DRAFT), lengths)
            read, chosen = chosen[is_prompt], chosen[~is_prompt]
            weight = min(1.0, _PROMPT_TOKENS / len(read))
            self._in_prompts *= max(0.0, 1 - len(read) / _PROMPT_TOKENS)
            self._in_prompts += weight * np.bincount(read.ravel(), minlength=count)
        self._in_replies *= 0.5 ** (len(chosen) / _HALF_LIFE_TOKENS)
        self._in_replies += np.bincount(chosen.ravel(), minlength=count)
        self._credit = min(self._capacity, self._credit + chosen.size / CHOICES_PER_SWAP)

    def swaps(self, is_held: np.ndarray) -> list[tuple[int, int]]:
        """Experts to bring in, each with the one that it replaces."""
        if self._new_tokens < _TOKENS_BETWEEN_SWAPS or self._credit < 1:
            return []
        scores, self._new_tokens = self._in_replies + self._in_prompts, 0
        order = scores.argsort(kind="stable")
        held, others = order[is_held[order]], order[~is_held[order]][::-1]
        most = min(len(held), len(others), int(self._credit))
        held, others = held[:most], others[:most]
        pays = scores[others] > _LEAD_FACTOR * scores[held] + _LEAD_CHOICES
        self._credit -= int(pays.sum())
        return list(zip(others[pays].tolist(), held[pays].tolist(), strict=True))
