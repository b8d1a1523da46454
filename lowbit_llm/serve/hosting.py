"""The models of a server, by name."""

import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from ..batching.scheduler import Scheduler
from ..generation.runtime import LanguageModel
from .engine import Engine
from .exchange import Exchange
from .grammar_trial import STACK_BYTES
from .planner import Planner
from .protocol import CompletionRequest


@dataclass
class Settings:
    model_name: str
    api_key: str | None
    max_streams: int
    max_queue: int
    max_body_bytes: int
    max_length: int | None
    cache_budget: int | None
    prefill_tokens: int
    drafting: dict[str, Any] = field(default_factory=dict)


class Host:
    """A loaded model, with all that answers its requests."""

    def __init__(self, name: str, model: LanguageModel, tokenizer: Any, settings: Settings) -> None:
        scheduler = Scheduler(
            model, settings.max_streams, settings.cache_budget, settings.prefill_tokens
        )
        self.name = name
        self.token_limit = min(scheduler.token_limit, settings.max_length or scheduler.token_limit)
        self.planner = Planner(model, tokenizer, self.token_limit, settings.drafting)
        self.engine = Engine(scheduler, settings.max_streams + settings.max_queue)
        self.being_planned = 0  # replies that have a place, but are not in the engine yet

    async def warm_up(self) -> None:
        exchange = Exchange(self.engine, None)
        exchange.start(self.planner.plan(CompletionRequest(prompt=[0], max_tokens=2), exchange))
        async for _ in exchange.updates():
            pass


class Hosts:
    def __init__(self, model: LanguageModel, tokenizer: Any, settings: Settings) -> None:
        # A grammar that passed its trial must fit the stacks of our threads, on any system.
        threading.stack_size(2 * STACK_BYTES)
        self.settings, self.started = settings, int(time.time())
        self.only = Host(settings.model_name, model, tokenizer, settings)
        self.metrics = self.only.engine.metrics

    @asynccontextmanager
    async def use(self, name: str | None) -> AsyncIterator[Host]:
        """The model that a request names."""
        yield self.only

    async def start(self) -> None:
        await self.only.warm_up()

    def stop(self) -> None:
        """Ends the open replies with an error."""
        self.only.engine.stop()
