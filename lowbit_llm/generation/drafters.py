"""Sources of guesses at the next tokens. A wrong guess costs time and changes nothing."""

from collections import defaultdict
from typing import Any

import torch
from transformers.cache_utils import DynamicCache

from ..kernels.layers import chunk_bounds
from ..nn.cache_argument import CACHE_ARGUMENT
from ..predictor import Predictor
from .steppers import cached_stepper, growing_cache, rope_boundary

LONGEST_MATCH = 16
_PLACES_COMPARED = 8


def common_length(left: list[int], right: list[int]) -> int:
    """Of the prefix that both share. Comparing slices runs in C."""
    low, high = 0, min(len(left), len(right))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if left[low:middle] == right[low:middle] else (low, middle - 1)
    return low


class Drafter:
    """`tokens` is the whole text, which only grows from one call to the next."""

    def evidence(self, tokens: list[int]) -> int:
        """How much speaks for the next guess, as a length of matching text. 0: there is none."""
        return LONGEST_MATCH // 2

    def draft(self, tokens: list[int], count: int) -> list[int]:
        """At most `count` tokens. `evidence` has just been called."""
        raise NotImplementedError


class PromptLookup(Drafter):
    """Guesses that the text goes on as it did where its last tokens stood before."""

    def __init__(self, longest_match: int = LONGEST_MATCH) -> None:
        self._longest_match = longest_match
        self._key_length = min(2, longest_match)
        self._followers: dict[tuple[int, ...], list[int]] = defaultdict(list)
        self._indexed = self._key_length
        self._source = 0

    def evidence(self, tokens: list[int]) -> int:
        end, size = len(tokens), self._key_length
        for place in range(self._indexed, end):
            self._followers[tuple(tokens[place - size : place])].append(place)
        self._indexed = max(end, size)
        places = self._followers.get(tuple(tokens[-size:]))
        if not places:
            return 0

        def before(place: int) -> list[int]:
            return tokens[max(0, place - self._longest_match) : place][::-1]

        ending, half = before(end), _PLACES_COMPARED // 2
        # The first places too: a text that is being copied lies before its copy.
        match, self._source = max(
            (common_length(before(place), ending), place)
            for place in {*places[:half], *places[-half:]}
        )
        return match

    def draft(self, tokens: list[int], count: int) -> list[int]:
        # A source that runs into the present repeats.
        return (tokens[self._source : self._source + count] * count)[:count]


class DraftModel(Drafter):
    """The greedy continuation by a smaller model with the same tokenizer."""

    def __init__(self, model: Any, vocabulary: int) -> None:
        self._stepper = cached_stepper(model, growing_cache(model))
        self._fed: list[int] = []
        self._vocabulary = vocabulary
        config = model.config.get_text_config(decoder=True)
        self._own_vocabulary = config.vocab_size
        window = getattr(config, "max_position_embeddings", None) or float("inf")
        self._window = min(window, rope_boundary(config)[0])

    def draft(self, tokens: list[int], count: int) -> list[int]:
        kept = min(common_length(self._fed, tokens), len(tokens) - 1)
        new, drafted = tokens[kept:], list[int]()
        if len(tokens) + count > self._window or max(new) >= self._own_vocabulary:
            return []
        if len(self._fed) > kept:
            self._stepper.rewind(len(self._fed) - kept)
        for _ in range(count):
            logits = self._stepper.feed(torch.tensor([new]))
            new = [int(logits[0, : self._vocabulary].numpy().argmax())]
            drafted += new
        self._fed = tokens + drafted[:-1]
        return drafted


class PredictorDrafter(Drafter):
    """A checkpoint's multi-token-prediction layer, which reads the model's last hidden states.

    It sees only the tokens that were computed for this reply, not those of a reused prefix.
    """

    def __init__(self, model: Any, predictor: Predictor) -> None:
        self._predictor = predictor
        self._embed, self._head = model.get_input_embeddings(), model.get_output_embeddings()
        self._cache = DynamicCache(config=predictor.block.config)
        self._unread: dict[int, torch.Tensor] = {}  # hidden states by position

    def observe(self, start: int, hidden: torch.Tensor) -> None:
        """hidden [tokens, size]. States of rejected tokens are overwritten before they are read."""
        self._unread.update(enumerate(hidden, start))

    def _advance(self, hidden: torch.Tensor, following: list[int]) -> torch.Tensor:
        inputs = self._predictor.join(self._embed(torch.tensor(following)), hidden)[None]
        for start, end in chunk_bounds(len(following)):
            output = self._predictor.block(
                inputs_embeds=inputs[:, start:end], use_cache=True, **{CACHE_ARGUMENT: self._cache}
            )
        return output.last_hidden_state[0, -1:]  # type: ignore[no-any-return]

    def draft(self, tokens: list[int], count: int) -> list[int]:
        positions = range(min(self._unread), len(tokens) - 1)
        hidden = torch.stack([self._unread[position] for position in positions])
        following, drafted = tokens[positions.start + 1 :], list[int]()
        self._unread.clear()
        for _ in range(count):
            hidden = self._advance(hidden, following)
            following = [int(self._head(hidden).argmax())]
            drafted += following
        if count > 1:
            self._cache.crop(1 - count)
        return drafted
