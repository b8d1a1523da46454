"""Sources of guesses at the next tokens. A wrong guess costs time and changes nothing."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from ..nn.stock_state import state_of
from ..state.program_state import ProgramState
from .caches import growing_cache
from .runner import Piece, runner_for
from .runtime import LanguageModel
from .stream import Stream, feed

LONGEST_MATCH = 16
_PLACES_COMPARED = 8

Text = TypeVar("Text")


def common_length(left: list[int], right: list[int]) -> int:
    """Of the prefix that both share. Comparing slices runs in C."""
    low, high = 0, min(len(left), len(right))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if left[low:middle] == right[low:middle] else (low, middle - 1)
    return low


class DraftRequest(NamedTuple):
    drafter: Any
    tokens: list[int]
    length: int  # of the draft, at most


class Drafter:
    """For one text. `tokens` is all of it, and only grows from one call to the next."""

    @property
    def batch_key(self) -> Hashable:
        """Drafters with equal keys can share a call of `draft_together`."""
        return self

    def evidence(self, tokens: list[int]) -> int:
        """How much speaks for the next guess, as a length of matching text. 0: there is none."""
        return LONGEST_MATCH // 2

    def draft(self, tokens: list[int], count: int) -> list[int]:
        """At most `count` tokens. `evidence` has just been called."""
        raise NotImplementedError

    def draft_together(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        """If it raises, it may be asked again."""
        return [drafter.draft(tokens, length) for drafter, tokens, length in requests]

    def before_step(self, tokens: list[int], piece: Piece) -> int:
        """Says for how many of the piece's last tokens `observe` needs the hidden states."""
        return 0

    def observe(self, hidden: torch.Tensor) -> None:
        """The model's hidden states [tokens, width]. The last may be of tokens that it rejects."""


def greedy_tokens(logits: torch.Tensor) -> list[int]:
    """Of each row. numpy's search is several times as fast as torch's."""
    return logits.float().cpu().numpy().argmax(-1).tolist()  # type: ignore[no-any-return]


def embed(model: LanguageModel, tokens: list[int]) -> torch.Tensor:
    """On the CPU, where the drafters run."""
    ids = torch.tensor(tokens, device=model.device)
    return model.get_input_embeddings()(ids).float().cpu()  # type: ignore[no-any-return]


def chain_drafts(
    step: Callable[[dict[Text, list[int]], torch.Tensor], tuple[list[int], torch.Tensor]],
    texts: dict[Text, list[int]],
    hidden: torch.Tensor,
    lengths: dict[Text, int],
) -> dict[Text, list[int]]:
    """One `step` for each drafted token, over all the texts that want another.

    It takes each text's new tokens and their hidden states, and gives each a guess and a state.
    """
    drafts: dict[Text, list[int]] = {text: [] for text in texts}
    while texts:
        guesses, hidden = step(texts, hidden)
        for text, guess in zip(texts, guesses, strict=True):
            drafts[text].append(guess)
        rows = {text: row for row, text in enumerate(texts) if len(drafts[text]) < lengths[text]}
        texts, hidden = {text: drafts[text][-1:] for text in rows}, hidden[[*rows.values()]]
    return drafts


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
            stream.tokens += greedy_tokens(output.logits[:, : self._vocabulary])
        return stream.tokens[len(tokens) :]
