"""One growing text: its prompt is read in pieces, and then each step drafts, verifies and commits.

`generate`, chats and the scheduler all decode through this class. Tokens are still chosen one by
one. A draft only means that, when the choice equals it, the next logits are there already. So
sampling draws the same numbers, and gives the same text.
"""

from collections.abc import Collection, Generator, Iterable
from typing import TYPE_CHECKING

import torch
from transformers.cache_utils import Cache

from ..state.program_state import ProgramState
from ..state.sequence import SequenceState
from .images import NO_IMAGES, PromptImages
from .runner import Output, Piece, Runner

if TYPE_CHECKING:
    from .speculation import Speculator

# A snapshot this near to the end of a piece costs no pass of its own: the log can rewind to it.
LOGGED_TOKENS = 16
_TOKENS_BETWEEN_SNAPSHOTS = 2048


class Stream:
    def __init__(
        self,
        runner: Runner,
        cache: Cache,
        state: SequenceState,
        tokens: list[int],
        speculator: "Speculator | None" = None,
        snapshot_lengths: Collection[int] = (),
        images: PromptImages = NO_IMAGES,
    ) -> None:
        """`state` holds a prefix of `tokens`, to which the caller appends each chosen token.

        Later prompts are likely to part from this one soon after each of `snapshot_lengths`.
        """
        self.runner, self.cache, self.state, self.tokens = runner, cache, state, tokens
        self.speculator, self._prompt_length = speculator, len(tokens)
        self.images = images
        self._marks: list[int] = []
        self._takes_snapshots = bool(snapshot_lengths) and runner.is_fused
        if self._takes_snapshots:
            self._take_snapshot(start := len(state.tokens))
            self._marks = sorted(each for each in snapshot_lengths if each > start + LOGGED_TOKENS)

    @property
    def unread(self) -> int:
        return len(self.tokens) - len(self.state.tokens)

    @property
    def is_decoding(self) -> bool:
        return self.unread == 1 and len(self.tokens) > self._prompt_length

    def _take_snapshot(self, length: int) -> None:
        assert isinstance(self.state, ProgramState)
        self.state.take_snapshot(length)

    def cross_rope_boundary(self) -> None:
        """Call it before each step. LongRoPE switches tables once, so all keys are made again."""
        boundary, keeps_changing = self.runner.rope_boundary
        if len(self.tokens) > boundary and not self.state.is_past_rope_boundary:
            if not keeps_changing:
                self.state.rewind(0)
            self.state.is_past_rope_boundary = True

    def prompt_piece(self, budget: int) -> Piece:
        start, tentative = len(self.state.tokens), 0
        end = start + self.runner.piece_tokens(self.state, self.unread, budget)
        if span := self.images.span_around(end):
            end = span.start if span.start > start else span.stop
        if self.state.is_recurrent:
            inside = [mark for mark in self._marks if start < mark < end]
            if inside and end - inside[0] > LOGGED_TOKENS:
                end = inside[0]
            elif inside:
                tentative = end - inside[0]
        keep, tokens = int(end == len(self.tokens)), self.tokens[start:end]
        return Piece(self.cache, self.state, tokens, keep, tentative, len(self.tokens), self.images)

    def decode_piece(self, draft: list[int]) -> Piece:
        tokens, length = [self.tokens[-1], *draft], len(self.tokens) + len(draft)
        return Piece(self.cache, self.state, tokens, len(tokens), len(draft), length, self.images)

    def record(self, piece: Piece, output: Output) -> None:
        """For a piece that the runner has cached."""
        start = len(self.state.tokens)
        self.state.tokens += piece.tokens
        if output.hidden is not None and self.speculator:
            self.speculator.observer.observe(output.hidden)
        if self._takes_snapshots and start < self._prompt_length:
            end = len(self.state.tokens)
            is_due = end // _TOKENS_BETWEEN_SNAPSHOTS > start // _TOKENS_BETWEEN_SNAPSHOTS
            for length in [mark for mark in self._marks if start < mark <= end] + [end] * is_due:
                self._take_snapshot(length)

    def verify(self, piece: Piece, output: Output) -> Generator[torch.Tensor, None, None]:
        """Yields logits [1, vocabulary] for as long as the token appended for them was drafted.

        When it ends or is closed, the state holds all tokens but the newest.
        """
        draft = piece.tokens[len(piece.tokens) - piece.keep + 1 :]
        if not draft:
            yield from [output.logits] * piece.keep
            return
        assert self.speculator is not None
        accepted_length = len(self.state.tokens) - len(draft)
        try:
            for logits, drafted in zip(output.logits.split(1), [*draft, None], strict=True):
                yield logits
                if self.tokens[-1] != drafted:
                    return
                accepted_length += 1
                self.speculator.accept()
        finally:
            self.state.rewind(accepted_length)


def prompt_pieces(streams: Iterable[Stream], budget: int) -> dict[Stream, Piece]:
    """The streams' next pieces in turn, until they have `budget` tokens together."""
    pieces = {}
    for stream in streams:
        pieces[stream] = stream.prompt_piece(budget)
        if (budget := budget - len(pieces[stream].tokens)) <= 0:
            break
    return pieces


def feed(runner: Runner, pieces: dict[Stream, Piece]) -> dict[Stream, Output]:
    """One step of the runner."""
    hidden_rows = [
        stream.speculator.observer.before_step(stream.tokens, piece) if stream.speculator else 0
        for stream, piece in pieces.items()
    ]
    outputs = runner.step([*pieces.values()], hidden_rows)
    for (stream, piece), output in zip(pieces.items(), outputs, strict=True):
        stream.record(piece, output)
    return dict(zip(pieces, outputs, strict=True))
