"""Carries one request's replies from the scheduler's thread to the event loop."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..batching.job import Job, Listener
from ..replies.token_stream import PrefillProgress
from ..syntax.reader import Delta
from ..syntax.rules import SchemaError
from .engine import Engine
from .planner import Choice
from .protocol import ApiError

logger = logging.getLogger("lowbit_llm.serve")

# A token with its log-probability, and then the likeliest tokens with theirs. They are the model's
# own, before any penalty or temperature.
Step = list[tuple[int, float]]


class Usage(NamedTuple):
    prompt: int
    cached: int  # of the prompt
    generated: int


@dataclass
class Update:
    index: int  # of the choice
    deltas: list[Delta] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    tokens: int = 0  # of the reply so far
    is_reasoning: bool = False  # its token is a part of the reasoning, or of what closes that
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
        self.first_token_seconds: float | None = None
        self.reasoning_tokens: list[int] = []  # of each choice

    def start(self, choices: list[Choice]) -> None:
        self.choices, self.reasoning_tokens = choices, [0] * len(choices)
        self._indices = {choice.job: index for index, choice in enumerate(choices)}
        self._sent = dict.fromkeys(self._indices, 0)
        self._engine.submit(list(self._indices))

    def usage(self) -> Usage:
        """The choices of one prompt count it once."""
        prompts = [choice.job.completion for choice in self.choices if choice.is_first]
        return Usage(
            sum(each.prompt_tokens for each in prompts),
            sum(each.cached_tokens for each in prompts),
            sum(len(choice.job.completion.token_ids) for choice in self.choices),
        )

    @property
    def finish_reasons(self) -> list[str | None]:
        return [c.reader.finish_reason(c.job.completion.finish_reason) for c in self.choices]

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

    def _steps(self, tokens: list[int], logits: torch.Tensor) -> list[Step]:
        """`logits`: [tokens, vocabulary]."""
        logprobs = logits.log_softmax(-1).nan_to_num_(-9999.0, neginf=-9999.0)
        chosen = torch.tensor(tokens, device=logits.device)[:, None]
        listed = torch.cat([chosen, logprobs.topk(self._top_logprobs or 0).indices], 1)
        rows = zip(listed.tolist(), logprobs.gather(1, listed).tolist(), strict=True)
        return [list(zip(*row, strict=True)) for row in rows]

    def on_prompt_logits(self, job: Job, tokens: list[int], logits: torch.Tensor) -> None:
        self._send(Update(self._indices[job], steps=self._steps(tokens, logits)))

    def on_token(self, job: Job, logits: torch.Tensor) -> None:
        tokens = job.completion.token_ids
        update = Update(self._indices[job], tokens=len(tokens))
        if len(tokens) == 1:
            self.first_token_seconds = time.perf_counter() - self._arrival
            self._engine.metrics.first_token.observe(self.first_token_seconds)
        # Those who score a prompt drop the last entry, so it must be there for any token.
        is_listed = job.scores_prompt or tokens[-1] not in job.decoding.stop_ids
        if self._top_logprobs is not None and is_listed:
            update.steps = self._steps(tokens[-1:], logits[None])
        text = job.completion.text[self._sent[job] :]
        self._sent[job] += len(text)
        self._send(update, text)

    def on_end(self, job: Job) -> None:
        self._engine.release(job)
        # The exchange holds its jobs. Without a cycle, both go as soon as the response has.
        job.listener = Listener()
        self._send(Update(self._indices[job], tokens=len(job.completion.token_ids)), is_last=True)

    async def updates(self) -> AsyncIterator[Update]:
        for index, choice in enumerate(self.choices):
            # Nothing comes before a prompt's first token, so it has no log-probability.
            first = [[(choice.job.tokens[0], math.nan)]] if choice.job.scores_prompt else []
            if choice.echo or first:
                yield Update(index, [{"content": choice.echo}], first)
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
            update.is_reasoning = choice.reader.reasoning is not None
            update.deltas = choice.reader.read(text, is_last) if text or is_last else []
            if any("reasoning_content" in delta for delta in update.deltas):
                self.reasoning_tokens[update.index] = update.tokens
            if is_last:
                unfinished -= 1
                update.finish_reason = self.finish_reasons[update.index]
            yield update
