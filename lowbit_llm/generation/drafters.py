"""Sources of guesses at the next tokens. A wrong guess costs time and changes nothing."""

from collections import defaultdict

import torch
from transformers.cache_utils import DynamicCache

from ..kernels.chunks import chunk_bounds
from ..nn.cache_argument import CACHE_ARGUMENT
from ..nn.stock_state import state_of
from ..state.program_state import ProgramState
from .caches import growing_cache
from .mtp import MtpLayer
from .runner import runner_for
from .runtime import LanguageModel
from .stream import Stream, feed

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

    def __init__(self, model: LanguageModel, vocabulary: int) -> None:
        self._cache = growing_cache(model)
        self._runner, self._state = runner_for(model, self._cache), state_of(self._cache)
        if not self._runner.can_take_back(self._state):
            raise ValueError(
                f"A {type(model).__name__} has recurrent layers that are not fused, and those "
                "cannot take back a wrong guess. Use another draft model."
            )
        self._vocabulary = vocabulary
        config = model.config.get_text_config(decoder=True)
        self._own_vocabulary = config.vocab_size
        window = getattr(config, "max_position_embeddings", None) or float("inf")
        self._window = min(window, self._runner.rope_boundary[0])

    def draft(self, tokens: list[int], count: int) -> list[int]:
        state, runner = self._state, self._runner
        kept = state.rewind(min(common_length(state.tokens, tokens), len(tokens) - 1))
        if len(tokens) + count > self._window or max(tokens[kept:]) >= self._own_vocabulary:
            return []
        stream = Stream(runner, self._cache, state, list(tokens))
        for _ in range(count):
            while stream.unread:
                output = feed(runner, {stream: stream.prompt_piece(runner.chunk_tokens)})[stream]
            if isinstance(state, ProgramState) and len(state.tokens) == len(tokens):
                state.drop_snapshots()
                state.take_snapshot(len(tokens))  # for recurrent layers, which a guess overwrites
            stream.tokens.append(int(output.logits[0, : self._vocabulary].numpy().argmax()))
        return stream.tokens[len(tokens) :]


class MtpDrafter(Drafter):
    """A checkpoint's multi-token-prediction layer, which reads the model's last hidden states.

    It sees only the tokens that were computed for this reply, not those of a reused prefix.
    """

    def __init__(self, model: LanguageModel, mtp_layer: MtpLayer) -> None:
        self._mtp_layer = mtp_layer
        self._embed, self._head = model.get_input_embeddings(), model.get_output_embeddings()
        self._cache = DynamicCache(config=mtp_layer.block.config)
        self._unread: dict[int, torch.Tensor] = {}  # hidden states by position

    def observe(self, start: int, hidden: torch.Tensor) -> None:
        """hidden [tokens, size]. States of rejected tokens are overwritten before they are read."""
        self._unread.update(enumerate(hidden, start))

    def _advance(self, hidden: torch.Tensor, following: list[int]) -> torch.Tensor:
        inputs = self._mtp_layer.join(self._embed(torch.tensor(following)), hidden)[None]
        for start, end in chunk_bounds(len(following)):
            output = self._mtp_layer.block(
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
