"""Follows a reply token by token, to apply its grammars and to stop it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from ..replies.text_stream import TextStream
from .forms import filled, trimmed
from .reader import MessageReader, ReplyFormat, State
from .rules import SchemaError, problem_of


class Follower:
    """A stopping criterion, which ends the reply when its reader says so."""

    def __init__(
        self, reader: MessageReader, decode: Callable[[list[int]], str], held_back: Sequence[str]
    ) -> None:
        self.reader, self._text, self._read = reader, TextStream(decode, (), held_back), 0

    def __call__(self, ids: torch.Tensor, scores: object, **_: Any) -> torch.Tensor:
        self._text.push(int(ids[0, -1]))
        new = self._text.visible()[self._read :]
        self._read += len(new)
        self.reader.read(new, False)
        return torch.tensor([self.reader.has_stopped])


@dataclass
class Grammars:
    """llguidance's matchers, at their start."""

    vocabulary: Any
    # One of these must hold for all that follows the reasoning.
    answers: list[Any] = field(default_factory=list)
    reasoning: Any = None  # how that opens
    calls: Any = None  # without `answers`, it holds from where the model begins a call
    is_strict: bool = True


class Constraint:
    """A logits processor for a plain text that must fit a grammar."""

    def __init__(self, grammars: Grammars) -> None:
        self._grammars, self._has_started = grammars, False
        # Several may fit what has been written. They then run side by side.
        self._live = [each.deep_copy() for each in grammars.answers]

    def _consume(self, token: int) -> None:
        self._live = [each for each in self._live if each.try_consume_tokens([token])]

    def _allowed(self, scores: torch.Tensor) -> Any:
        """[vocabulary] booleans, or None for any token."""
        masks = [numpy.frombuffer(each.compute_logit_bias(), numpy.uint8) for each in self._live]
        if failed := [each for each in self._live if each.is_error()]:
            if self._grammars.is_strict:
                raise SchemaError(f"The schema is too complex to enforce: {problem_of(failed[0])}")
            self._live = masks = []
        return numpy.any(masks, axis=0)[: scores.shape[1]] if masks else None

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._has_started:  # before that, the last of `ids` is still the prompt's
            self._consume(int(ids[0, -1]))
        self._has_started = True
        allowed = self._allowed(scores)
        return (
            scores
            if allowed is None
            else scores.masked_fill_(torch.from_numpy(~allowed), -torch.inf)
        )


class MessageConstraint(Constraint):
    """For a chat's reply. Its reasoning is free, and so is its text unless `answers` say otherwise.

    Reasoning, and each call after the first, is the model's own decision: it is allowed only if the
    likeliest token begins it. So a model that was never taught either is not lured into it.
    """

    def __init__(
        self, grammars: Grammars, format: ReplyFormat, reader: MessageReader, stop_ids: list[int]
    ) -> None:
        """`reader` is a Follower's, which has read each token by the time that we are called."""
        super().__init__(grammars)
        self._format, self._reader, self._stop_ids = format, reader, stop_ids
        self._opening = grammars.reasoning and grammars.reasoning.deep_copy()
        self._forced: list[int] = []
        self._state, self._calls = reader.state, 0
        if self._state is State.REASONING:
            self._live, self._opening = [], None

    def _tokens(self, marked: str) -> list[int]:
        tokens: list[int] = []
        for run in self._format.markers.runs(marked):
            tokens += (
                [run] if isinstance(run, int) else self._grammars.vocabulary.greedy_tokenize(run)
            )
        return tokens

    def _start(self, matchers: list[Any]) -> None:
        """They catch up with what the reader holds. Their forms need none of its white space."""
        tokens = self._tokens("".join(self._reader.held.split()))
        self._live = [each.deep_copy() for each in matchers]
        consumed = [each.try_consume_tokens(tokens) for each in self._live]
        if not self._grammars.answers and consumed[0] < len(tokens):
            self._live = []  # it is a call of no tool that was offered
        self._live = [
            m for m, count in zip(self._live, consumed, strict=False) if count == max(consumed)
        ]

    def _consume(self, token: int) -> None:
        super()._consume(token)
        if self._opening and not self._opening.try_consume_tokens([token]):
            self._opening = None
        grammars, before, self._state = self._grammars, self._state, self._reader.state
        has_called, self._calls = self._reader.calls > self._calls, self._reader.calls
        if not grammars.answers:
            is_next = has_called and not self._format.syntax.opening
            if self._state is not State.CALL:
                self._live = []
            elif before is not State.CALL or is_next:
                self._start([grammars.calls])
        elif self._state is State.REASONING and self._opening:
            self._live, self._opening = [], None
        elif before is State.REASONING and self._state is not State.REASONING and not self._live:
            self._start(grammars.answers)

    def _only(self, tokens: list[int], scores: torch.Tensor) -> Any:
        allowed = numpy.zeros(scores.shape[1], bool)
        allowed[tokens] = True
        return allowed

    def _allowed(self, scores: torch.Tensor) -> Any:
        reader, allowed = self._reader, super()._allowed(scores)
        if not self._grammars.answers:
            return allowed
        best = int(scores[0].numpy().argmax())
        if allowed is None and reader.reasoning is not None:
            if best in self._stop_ids and not self._forced:  # the answer is still to come
                closing = self._format.markers.marked(filled(reader.reasoning.closing))
                self._forced = self._tokens(closing)
            if self._forced:
                return self._only([self._forced.pop(0)], scores)
            return ~self._only(self._stop_ids, scores)
        if allowed is None:  # the reply has begun a marker of reasoning, and must finish it
            bias = self._opening.compute_logit_bias() if self._opening else None
            return bias and numpy.frombuffer(bias, numpy.uint8)[: scores.shape[1]] > 0
        if self._opening and self._opening.validate_tokens([best]):
            allowed[best] = True
        is_between_calls = reader.calls and reader.held.strip() in (
            "",
            trimmed(self._format.syntax.separator),
        )
        if is_between_calls and not allowed[best] and self._stop_ids:
            return self._only(self._stop_ids, scores)
        return allowed
