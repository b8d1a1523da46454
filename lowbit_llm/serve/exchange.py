"""Carries one request's replies from the scheduler's thread to the event loop."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ..batching.job import Job, Listener
from ..replies.token_stream import PrefillProgress
from ..syntax.reader import Delta
from ..syntax.rules import SchemaError
from .engine import Engine
from .planner import Choice
from .protocol import ApiError

logger = logging.getLogger("lowbit_llm.serve")

Scored = tuple[int, float]  # a token and its log-probability


@dataclass
class Update:
    index: int  # of the choice
    deltas: list[Delta] = field(default_factory=list)
    # The chosen token and then the likeliest, before any penalty or temperature.
    logprobs: list[Scored] | None = None
    progress: dict[str, Any] | None = None
    finish_reason: str | None = None


class Exchange(Listener):
    def __init__(self, engine: Engine, top_logprobs: int | None) -> None:
        self._engine, self._top_logprobs = engine, top_logprobs
        self._loop, self._arrival = asyncio.get_running_loop(), time.perf_counter()
        self._events: asyncio.Queue[tuple[Update, str, bool]] = asyncio.Queue()
        self.choices: list[Choice] = []
        self._indices: dict[Job, int] = {}
        self._sent: dict[Job, int] = {}  # characters

    def start(self, choices: list[Choice]) -> None:
        self.choices = choices
        self._indices = {choice.job: index for index, choice in enumerate(choices)}
        self._sent = dict.fromkeys(self._indices, 0)
        self._engine.submit(list(self._indices))

    def cancel(self) -> None:
        for choice in self.choices:
            choice.job.is_cancelled = True

    def _send(self, update: Update, text: str = "", is_last: bool = False) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._events.put_nowait, (update, text, is_last))

    def on_progress(self, job: Job, progress: PrefillProgress) -> None:
        figures = {
            "total": progress.total,
            "cache": progress.cached,
            "processed": progress.cached + progress.processed,
            "time_ms": round((time.perf_counter() - self._arrival) * 1000),
        }
        self._send(Update(self._indices[job], progress=figures))

    def on_token(self, job: Job, logits: torch.Tensor) -> None:
        update, tokens = Update(self._indices[job]), job.completion.token_ids
        if len(tokens) == 1:
            self._engine.metrics.first_token.observe(time.perf_counter() - self._arrival)
        if self._top_logprobs is not None and tokens[-1] not in job.decoding.stop_ids:
            logprobs = logits.log_softmax(-1).nan_to_num(-9999.0, neginf=-9999.0)
            listed = [tokens[-1], *logprobs.topk(self._top_logprobs).indices.tolist()]
            update.logprobs = list(zip(listed, logprobs[listed].tolist(), strict=True))
        text = job.completion.text[self._sent[job] :]
        self._sent[job] += len(text)
        self._send(update, text)

    def on_end(self, job: Job) -> None:
        self._engine.release(job)
        # The exchange holds its jobs. Without a cycle, both go as soon as the response has.
        job.listener = Listener()
        self._send(Update(self._indices[job]), is_last=True)

    async def updates(self) -> AsyncIterator[Update]:
        for index, choice in enumerate(self.choices):
            if choice.echo:
                yield Update(index, [{"content": choice.echo}])
        unfinished = len(self.choices)
        while unfinished:
            update, text, is_last = await self._events.get()
            choice = self.choices[update.index]
            if is_last and (error := choice.job.error) is not None:
                if isinstance(error, ApiError):
                    raise error
                if isinstance(error, SchemaError):
                    raise ApiError(400, str(error), error.param)
                logger.error("A reply failed.", exc_info=error)
                raise ApiError(500, f"The reply failed. {type(error).__name__}: {error!s:.500}")
            update.deltas = choice.reader.read(text, is_last) if text or is_last else []
            if is_last:
                unfinished -= 1
                reason = choice.job.completion.finish_reason
                update.finish_reason = choice.reader.finish_reason(reason)
            yield update
