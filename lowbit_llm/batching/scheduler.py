"""Continuous batching: each step gives every running reply a token, and reads on in new prompts."""

import logging
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from typing import TypeVar

import torch

from ..generation.draft_length import DraftPrice
from ..generation.mtp_cache import drop_mtp_cache
from ..generation.runner import Output, Piece, runner_for
from ..generation.runtime import LanguageModel
from ..generation.speculation import propose
from ..generation.stream import Stream, feed, prompt_pieces
from ..kernels.structs import PAGE_TOKENS
from ..replies.options import token_limit
from ..replies.prefix_cache import ChatCache
from ..replies.token_stream import PrefillProgress, start_stream
from .cache_pool import CachePool
from .job import Job
from .prompt_files import PromptFiles

logger = logging.getLogger("lowbit_llm.batching")

# A prompt waits for another to cache their common prefix, if that saves this many tokens.
_PREFIX_WORTH_WAITING = 16
# How long a step with nothing else to do waits for the disk.
_FETCH_SECONDS = 0.002
# The tokens of a step in which a prompt is scored. Each has a row of logits, of up to 1 MB.
_SCORED_TOKENS = 128

Result = TypeVar("Result")


def _will_cache_prefix_of(stream: Stream, tokens: list[int]) -> bool:
    end = len(stream.state.tokens) + _PREFIX_WORTH_WAITING
    return stream.unread >= _PREFIX_WORTH_WAITING and stream.tokens[:end] == tokens[:end]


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
        self,
        model: LanguageModel,
        max_streams: int,
        cache_budget: int | None,
        prefill_tokens: int,
        files: PromptFiles | None = None,
    ) -> None:
        """`prefill_tokens` of prompts are read per step while replies are waiting for tokens."""
        if model.config.is_encoder_decoder:
            raise ValueError("Batching needs a decoder-only model. Use model.generate.")
        if type(max_streams) is not int or max_streams < 1:
            raise ValueError(f"max_streams must be 1 or more, not {max_streams!r}.")
        self._model, self._max_streams, self._prefill_tokens = model, max_streams, prefill_tokens
        self.pool = CachePool(model, cache_budget, files)
        self._runner = runner_for(model, self.pool.new_cache())
        self._boundary, keeps_changing = self._runner.rope_boundary
        # Past its boundary, a dynamic rotary embedding remembers the longest text of any request.
        window = int(self._boundary) if keeps_changing else token_limit(model, {})
        self.token_limit = self.pool.longest_text(window)
        self._price = DraftPrice()
        self._submitted: deque[Job] = deque()
        self._waiting: deque[Job] = deque()
        self._running: dict[Stream, Job] = {}  # the oldest first
        self._overtakes = 0  # of the job that has waited longest for memory
        self._is_oldest_turn = False
        self.preemptions = self.shared_pass_failures = self.used_bytes = 0
        self.others_bytes = 0  # in use by the schedulers that share its cores and cache budget
        self._fetch: tuple[Job, Future[ChatCache | None]] | None = None
        self._has_fetched: weakref.WeakSet[Job] = weakref.WeakSet()

    def submit(self, job: Job) -> None:
        self._submitted.append(job)

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._submitted) + len(self._waiting)

    def _bytes_in_use(self, more_tokens: int = 0, with_snapshots: bool = True) -> int:
        return sum(
            self.pool.bytes_of(stream.cache, len(stream.tokens) + more_tokens, with_snapshots)
            for stream in self._running
        )

    @torch.no_grad()
    def step(self) -> None:
        self._update_queues()
        if self._fetch is not None:
            self._finish_fetch(*self._fetch)
        elif self._waiting and not self._running and self.pool.follow_model():
            self._runner = runner_for(self._model, self.pool.new_cache())
        self._admit()
        for stream in self._running:
            stream.cross_rope_boundary()
        decoding = [stream for stream in self._running if stream.is_decoding]
        is_alone = not decoding and not self.others_bytes
        pieces = self._read_prompts(self._runner.chunk_tokens if is_alone else self._prefill_tokens)
        only_decodes, start = not pieces, time.perf_counter()
        # A draft needs at most one more page.
        may_draft = only_decodes and self._bytes_in_use(PAGE_TOKENS) <= self.pool.budget
        price = self._price.of(len(decoding)) if may_draft else float("inf")
        drafts = self._shared(lambda streams: propose(streams, price), decoding, decoding)
        pieces |= {stream: stream.decode_piece(draft) for stream, draft in drafts.items()}
        self.pool.leave_room(self._bytes_in_use())
        outputs = self._feed(pieces)
        if only_decodes and pieces:
            drafted = sum(piece.tentative for piece in pieces.values())
            self._price.record(len(decoding), drafted, time.perf_counter() - start)
        for stream, output in outputs.items():
            with _failing_alone(self._running[stream]):
                self._take(stream, pieces[stream], output)
        self._retire()
        self.used_bytes = self._bytes_in_use()

    def _update_queues(self) -> None:
        while self._submitted:
            self._waiting.append(self._submitted.popleft())
        for job in (*self._waiting, *self._running.values()):
            if job.is_cancelled:
                job.end("cancelled")
        self._waiting = deque(job for job in self._waiting if not job.has_ended)
        self._retire()
        self._make_room()
        while self._bytes_in_use() > self.pool.budget:
            # Its tokens are read again when there is room, which gives the same bits.
            self._waiting.appendleft(self._running.popitem()[1])
            self.preemptions += 1

    def _make_room(self) -> None:
        """Snapshots only save time later, so they give way before any reply does."""
        for stream in reversed(self._running):
            if self._bytes_in_use() <= self.pool.budget:
                return
            stream.state.drop_snapshots()
        # `token_limit` promises room for a lone reply, but not for its MTP cache as well.
        if len(self._running) == 1 and self._bytes_in_use() > self.pool.budget:
            [stream] = self._running
            stream.speculator = None
            drop_mtp_cache(stream.cache)

    def _retire(self) -> None:
        for stream, job in list(self._running.items()):
            if job.has_ended:
                del self._running[stream]
                if job.error is None and stream.state.tokens:
                    self.pool.keep(stream.cache)
                    self.pool.save(stream.cache)

    def _admit(self) -> None:
        """In order of arrival, but past jobs that wait for a prefix, the disk or memory."""
        is_overtaking = False
        for job in list(self._waiting):
            if len(self._running) >= self._max_streams:
                return
            if is_overtaking and self._overtakes >= self._max_streams:
                return  # or a flow of short prompts would keep a long one out for good
            is_coming = any(_will_cache_prefix_of(stream, job.tokens) for stream in self._running)
            if is_coming and not job.needs_prompt_logits:
                continue
            with _failing_alone(job):
                if self._running and not self._has_room_for(job):
                    is_overtaking = True
                    continue
                if self._waits_for_disk(job):
                    continue
                self._overtakes = self._overtakes + 1 if is_overtaking else 0
                self._start(job)
            self._waiting.remove(job)
            self._make_room()

    def _has_room_for(self, job: Job) -> bool:
        """With room for the others to grow, or the newcomer would soon be put back."""
        own = self.pool.bytes_for(len(job.tokens))
        if job.decoding.speculation.needs_mtp_cache:
            own += self.pool.mtp_bytes_for(len(job.tokens), self._runner.chunk_tokens)
        others = self.others_bytes + self._bytes_in_use(PAGE_TOKENS, with_snapshots=False)
        return own + others <= self.pool.budget

    def _waits_for_disk(self, job: Job) -> bool:
        """One prefix is read at a time, which may serve the other jobs too."""
        if self._fetch is not None and self._fetch[0] is job:
            return True
        in_use = (stream.cache for stream in self._running)
        if job in self._has_fetched or job.needs_prompt_logits:
            return False
        if not self.pool.is_on_disk(job.tokens, in_use, job.images):
            return False
        if self._fetch is None:
            self.pool.leave_room(self._bytes_in_use() + self.pool.bytes_for(len(job.tokens)))
            self._fetch = job, self.pool.fetch(job.tokens, job.images)
        return True

    def _finish_fetch(self, job: Job, fetch: Future[ChatCache | None]) -> None:
        if wait([fetch], 0 if self._running else _FETCH_SECONDS).done:
            self._fetch = None
            self._has_fetched.add(job)
            with _failing_alone(job):
                if (cache := fetch.result()) is not None:
                    self.pool.keep(cache)

    def _start(self, job: Job) -> None:
        if job.needs_prompt_logits:  # which no cache has
            cache = self.pool.new_cache()
        else:
            in_use = (stream.cache for stream in self._running)
            cache = self.pool.cache_for(job.tokens, in_use, job.images)
        stream = start_stream(self._model, self._runner, job.tokens, cache, job.decoding)
        self._running[stream], completion = job, job.completion
        if stream.speculator is not None:
            stream.speculator.stats = completion.speculation
        if not completion.token_ids:
            completion.cached_tokens = cache.reused_tokens
            self._report(stream)

    def _report(self, stream: Stream) -> None:
        job = self._running[stream]
        total, cached = job.completion.prompt_tokens, job.completion.cached_tokens
        job.listener.on_progress(
            job, PrefillProgress(total, cached, total - cached - stream.unread)
        )

    def _read_prompts(self, budget: int) -> dict[Stream, Piece]:
        """The oldest and the shortest go first in turn, so that neither waits for the other."""
        reading = [stream for stream in self._running if not stream.is_decoding]
        if not self._is_oldest_turn:
            reading.sort(key=lambda stream: stream.unread)
        self._is_oldest_turn = len(reading) > 1 and not self._is_oldest_turn
        scored = [stream for stream in reading if self._running[stream].needs_prompt_logits]
        pieces = prompt_pieces(reading, min(budget, _SCORED_TOKENS) if scored else budget)
        for stream in pieces.keys() & scored:
            pieces[stream] = pieces[stream]._replace(keep=len(pieces[stream].tokens))
        return pieces

    def _feed(self, pieces: dict[Stream, Piece]) -> dict[Stream, Output]:
        def run(streams: list[Stream]) -> dict[Stream, Output]:
            return feed(self._runner, {stream: pieces[stream] for stream in streams})

        sharing = [
            stream for stream, piece in pieces.items() if piece.text_length <= self._boundary
        ]
        return self._shared(run, list(pieces), sharing if self._runner.is_fused else [])

    def _shared(
        self,
        run: Callable[[list[Stream]], dict[Stream, Result]],
        streams: list[Stream],
        sharing: list[Stream],
    ) -> dict[Stream, Result]:
        """Runs those of the streams that are `sharing` in one call, and the others one by one."""
        results: dict[Stream, Result] = {}
        if len(sharing) > 1:
            try:
                results = run(sharing)
            except Exception:
                # Each runs by itself, below, and only the culprit fails again.
                self._note_shared_pass_failure()
        for stream in streams:
            if stream not in results:
                with _failing_alone(self._running[stream]):
                    results |= run([stream])
        return results

    def _note_shared_pass_failure(self) -> None:
        self.shared_pass_failures += 1
        # At powers of two, since it may fail at every step.
        if self.shared_pass_failures.bit_count() == 1:
            message = "A pass over several replies failed (failure %d). They ran one by one."
            logger.warning(message, self.shared_pass_failures, exc_info=True)

    def _take(self, stream: Stream, piece: Piece, output: Output) -> None:
        job = self._running[stream]
        if not job.completion.token_ids:
            self._report(stream)
        if job.needs_prompt_logits:
            job.score(len(stream.state.tokens) - len(piece.tokens), output.logits)
            piece = piece._replace(keep=int(not stream.unread))
            output = output._replace(logits=output.logits[-1:])
        if job.only_reads and not stream.unread:
            job.end("length")
            return
        with closing(stream.verify(piece, output)) as verified:
            for logits in verified:
                job.choose(logits)
                if job.has_ended:
                    return
