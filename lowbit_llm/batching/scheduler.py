"""Continuous batching: each step gives every running reply a token, and reads on in new prompts."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ..chat.options import token_limit
from ..chat.prefix_cache import ChatCache
from ..chat.token_stream import PrefillProgress, RecordingStepper, start_speculator
from ..generation.draft_length import DraftPrice
from ..generation.speculation import Speculator
from ..generation.steppers import FusedStepper, OnHidden, rope_boundary
from ..kernels.layers import CHUNK_TOKENS
from ..nn.cache import holds_every_token
from .cache_pool import CachePool, in_pages
from .job import Job
from .together import Piece, SharedPass

logger = logging.getLogger("lowbit_llm.batching")

# A prompt waits for another to cache their common prefix, if that saves this many tokens.
_PREFIX_WORTH_WAITING = 16


@dataclass(eq=False)
class _Stream:
    job: Job
    cache: ChatCache
    speculator: Speculator | None
    stepper: RecordingStepper | None = None  # for the steps in which it shares no pass

    @property
    def on_hidden(self) -> OnHidden | None:
        return self.speculator.on_hidden if self.speculator else None

    @property
    def unread(self) -> int:
        return len(self.job.tokens) - len(self.cache.token_ids)

    @property
    def is_decoding(self) -> bool:
        return self.unread == 1 and bool(self.job.completion.token_ids)

    def will_cache_prefix_of(self, tokens: list[int]) -> bool:
        end = len(self.cache.token_ids) + _PREFIX_WORTH_WAITING
        return self.unread >= _PREFIX_WORTH_WAITING and self.job.tokens[:end] == tokens[:end]


@contextmanager
def _failing_alone(job: Job) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        job.end("error", error)


class Scheduler:
    """One thread calls `step`. Any thread may call `submit`.

    The model may be edited only while no reply is running.
    """

    @torch.no_grad()
    def __init__(
        self, model: Any, max_streams: int, cache_budget: int | None, prefill_tokens: int
    ) -> None:
        """`prefill_tokens` of prompts are read per step while replies are waiting for tokens."""
        if model.config.is_encoder_decoder:
            raise ValueError("Batching needs a decoder-only model. Use model.generate.")
        if type(max_streams) is not int or max_streams < 1:
            raise ValueError(f"max_streams must be 1 or more, not {max_streams!r}.")
        self._model, self._max_streams, self._prefill_tokens = model, max_streams, prefill_tokens
        self.pool = CachePool(model, cache_budget)
        self._shared_pass = self._new_shared_pass()
        self._boundary, keeps_changing = rope_boundary(model.config)
        # Past its boundary, a dynamic rotary embedding remembers the longest text of any request.
        window = self._boundary if keeps_changing else token_limit(model, {})
        self.token_limit = int(min(window, self.pool.capacity))
        self._price = DraftPrice()
        self._submitted: deque[Job] = deque()
        self._waiting: deque[Job] = deque()
        self._running: list[_Stream] = []  # the oldest first
        self._overtakes = 0  # of the job that has waited longest for memory
        self._is_oldest_turn = False
        self.preemptions = self.shared_pass_failures = 0

    def _new_shared_pass(self) -> SharedPass | None:
        is_fused = FusedStepper.applies(self._model, self.pool.new_cache())
        return SharedPass(self._model) if is_fused else None

    def submit(self, job: Job) -> None:
        self._submitted.append(job)

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._submitted) + len(self._waiting)

    @property
    def used_tokens(self) -> int:
        return sum(in_pages(len(stream.job.tokens)) for stream in list(self._running))

    @torch.no_grad()
    def step(self) -> None:
        self._update_queues()
        if self._waiting and not self._running and self.pool.follow_model():
            self._shared_pass = self._new_shared_pass()
        self._admit()
        decoding = [stream for stream in self._running if stream.is_decoding]
        pieces = self._read_prompts(self._prefill_tokens if decoding else CHUNK_TOKENS)
        only_decodes, start = not pieces, time.perf_counter()
        price = self._price.of(len(decoding)) if only_decodes else float("inf")
        room = self.pool.capacity - self.used_tokens
        for stream in decoding:
            with _failing_alone(stream.job):
                tokens, speculator = stream.job.tokens, stream.speculator
                # A draft needs at most one more page.
                offer = price if room >= in_pages(1) * len(decoding) else float("inf")
                draft = speculator.propose(tokens, offer) if speculator else []
                pieces[stream] = Piece(stream.cache, [tokens[-1], *draft], 1 + len(draft))
        self.pool.leave_room(self.used_tokens)
        logits = self._feed(pieces)
        if only_decodes and pieces:
            drafted = sum(piece.keep - 1 for piece in pieces.values())
            self._price.record(len(decoding), drafted, time.perf_counter() - start)
        for stream, rows in logits.items():
            with _failing_alone(stream.job):
                self._take(stream, pieces[stream], rows)
        self._retire()

    def _update_queues(self) -> None:
        while self._submitted:
            self._waiting.append(self._submitted.popleft())
        for job in (*self._waiting, *(stream.job for stream in self._running)):
            if job.is_cancelled:
                job.end("cancelled")
        self._waiting = deque(job for job in self._waiting if not job.has_ended)
        self._retire()
        while self.used_tokens > self.pool.capacity:
            # Its tokens are read again when there is room, which gives the same bits.
            self._waiting.appendleft(self._running.pop().job)
            self.preemptions += 1

    def _retire(self) -> None:
        for stream in self._running:
            if stream.job.has_ended and stream.job.error is None and stream.cache.token_ids:
                self.pool.keep(stream.cache)
        self._running = [stream for stream in self._running if not stream.job.has_ended]

    def _admit(self) -> None:
        """In order of arrival, but past jobs that wait for a prefix or for memory."""
        is_overtaking = False
        for job in list(self._waiting):
            if len(self._running) >= self._max_streams:
                return
            if is_overtaking and self._overtakes >= self._max_streams:
                return  # or a flow of short prompts would keep a long one out for good
            if any(stream.will_cache_prefix_of(job.tokens) for stream in self._running):
                continue
            # With room to grow, or the newcomer would soon be put back.
            wanted = in_pages(len(job.tokens)) + in_pages(1) * len(self._running)
            if self.used_tokens + wanted > self.pool.capacity:
                is_overtaking = True
                continue
            self._overtakes = self._overtakes + 1 if is_overtaking else 0
            self._waiting.remove(job)
            with _failing_alone(job):
                self._running.append(self._start(job))

    def _start(self, job: Job) -> _Stream:
        cache = self.pool.cache_for(job.tokens, (stream.cache for stream in self._running))
        speculator = start_speculator(self._model, cache, job.decoding)
        stream, completion = _Stream(job, cache, speculator), job.completion
        if speculator is not None:
            speculator.stats = completion.speculation
        if not completion.token_ids:
            completion.cached_tokens = cache.reused_tokens
            self._report(stream)
        return stream

    def _report(self, stream: _Stream) -> None:
        total, cached = stream.job.completion.prompt_tokens, stream.job.completion.cached_tokens
        progress = PrefillProgress(total, cached, total - cached - stream.unread)
        stream.job.listener.on_progress(stream.job, progress)

    def _read_prompts(self, budget: int) -> dict[_Stream, Piece]:
        """The oldest and the shortest go first in turn, so that neither waits for the other."""
        pieces: dict[_Stream, Piece] = {}
        reading = [stream for stream in self._running if not stream.is_decoding]
        if not self._is_oldest_turn:
            reading.sort(key=lambda stream: stream.unread)
        self._is_oldest_turn = len(reading) > 1 and not self._is_oldest_turn
        for stream in reading:
            # Unfused layers round by the chunk, which therefore must not depend on the load.
            count = budget if self._shared_pass else CHUNK_TOKENS
            if len(stream.job.tokens) > self._boundary or not holds_every_token(stream.cache):
                count = stream.unread
            start = len(stream.cache.token_ids)
            tokens = stream.job.tokens[start : start + count]
            pieces[stream] = Piece(stream.cache, tokens, int(count >= stream.unread))
            if (budget := budget - len(tokens)) <= 0:
                break
        return pieces

    def _can_share(self, stream: _Stream) -> bool:
        return stream.on_hidden is None and len(stream.job.tokens) <= self._boundary

    def _feed(self, pieces: dict[_Stream, Piece]) -> dict[_Stream, torch.Tensor]:
        shared = {stream: piece for stream, piece in pieces.items() if self._can_share(stream)}
        logits: dict[_Stream, torch.Tensor] = {}
        if self._shared_pass is not None and len(shared) > 1:
            try:
                together = self._shared_pass.feed(list(shared.values()))
                logits.update(zip(shared, together, strict=True))
            except Exception:
                # Each runs by itself, below, and only the culprit fails again.
                self._note_shared_pass_failure()
        for stream, piece in pieces.items():
            if stream in logits:
                continue
            with _failing_alone(stream.job):
                if stream.stepper is None:
                    stream.stepper = RecordingStepper(self._model, stream.cache, stream.on_hidden)
                ids = torch.tensor([piece.tokens])
                logits[stream] = stream.stepper.feed(ids, keep=max(1, piece.keep))
        return logits

    def _note_shared_pass_failure(self) -> None:
        self.shared_pass_failures += 1
        # At powers of two, since it may fail at every step.
        if self.shared_pass_failures.bit_count() == 1:
            message = "A pass over several replies failed (failure %d). They ran one by one."
            logger.warning(message, self.shared_pass_failures, exc_info=True)

    def _take(self, stream: _Stream, piece: Piece, logits: torch.Tensor) -> None:
        job = stream.job
        if not job.completion.token_ids:
            self._report(stream)
        if not piece.keep:
            return
        draft = deque(piece.tokens[len(piece.tokens) - piece.keep + 1 :])
        for row in logits.split(1):
            token = job.choose(row)
            if job.has_ended or not draft or token != draft[0]:
                break
            draft.popleft()
            assert stream.speculator is not None
            stream.speculator.accept()
        if draft:
            stream.cache.crop(-len(draft))
