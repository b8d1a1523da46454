"""The models of a server: found by name, loaded on demand and unloaded within a budget."""

import asyncio
import gc
import logging
import threading
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..batching.background import in_background
from ..batching.prompt_files import PromptFiles
from ..batching.scheduler import Scheduler
from ..checkpoints.leftovers import listed
from ..kernels.memory import return_freed_memory
from ..quantize.memory_check import available_bytes
from ..syntax.grammar_trial import STACK_BYTES
from .engine import Engine, Worker
from .exchange import Exchange
from .planner import Planner
from .protocol import ApiError, CompletionRequest
from .settings import Generator, Settings, Source, Task

logger = logging.getLogger("lowbit_llm.serve")

_POLL_SECONDS = 0.02


class Host:
    """A loaded generating model, with all that answers its requests."""

    def __init__(self, name: str, generator: Generator, engine: Engine, settings: Settings) -> None:
        self.name, self.generator, self.engine = name, generator, engine
        most = engine.scheduler.token_limit
        self.token_limit = min(most, settings.max_length or most)
        model, tokenizer, drafting = generator
        self.planner = Planner(model, tokenizer, self.token_limit, drafting)
        self.being_planned = 0  # replies that have a place, but are not in the engine yet

    @property
    def modules(self) -> list[nn.Module]:
        draft = self.generator.drafting.get("assistant_model")
        return [self.generator.model, *([] if draft is None else [draft])]

    async def warm_up(self) -> None:
        exchange = Exchange(self.engine, None)
        exchange.start(self.planner.plan(CompletionRequest(prompt=[0], max_tokens=2), exchange))
        async for _ in exchange.updates():
            pass


def _tensor_bytes(host: Any) -> dict[int, int]:
    """By address, so that shared weights can be counted once."""
    tensors = (t for each in host.modules for t in (*each.parameters(), *each.buffers()))
    return {tensor.data_ptr(): tensor.nbytes for tensor in tensors}


def _check_budget(sources: Sequence[Source], budget: int | None) -> None:
    for source in sources:
        needed = source.nbytes + (source.base.nbytes if source.base else 0)
        if budget is not None and needed > budget and not source.is_resident:
            raise ValueError(
                f"{source.name} needs about {needed / 1e6:,.1f} MB, and --memory-budget is "
                f"{budget / 1e6:,.1f} MB. Raise that, or choose a smaller model or format."
            )


@dataclass(eq=False)
class Slot:
    """A source, and its model while that is loaded. Only the event loop changes it."""

    source: Source
    nbytes: int
    base: "Slot | None" = None
    host: Any = None  # a Host or a Retriever
    users: int = 0  # requests inside `use`
    waiting: int = 0  # requests that wait for `loading`
    last_use: float = 0.0
    is_leaving: bool = False  # another model waits for its memory, so it takes no new requests
    loading: asyncio.Task[None] | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self.users or (isinstance(self.host, Host) and self.host.engine.open_jobs))


class Hosts:
    def __init__(self, sources: Sequence[Source], settings: Settings) -> None:
        """Loads the first, so that what is wrong with it shows at once."""
        _check_budget(sources, settings.memory_budget)
        # A grammar that passed its trial must fit the stacks of our threads, on any system.
        threading.stack_size(2 * STACK_BYTES)
        self.settings, self.started = settings, int(time.time())
        self._free_bytes = available_bytes()
        self._cache_budget, self._files = settings.cache_budget, None
        if settings.prompt_cache is not None:
            self._files = PromptFiles(settings.prompt_cache, settings.prompt_cache_bytes)
        self.worker, self._turn = Worker(), asyncio.Lock()
        self.metrics = self.worker.metrics
        slots = {source: Slot(source, source.nbytes) for source in sources}
        for source, slot in slots.items():
            slot.base = None if source.base is None else slots[source.base]
            self.metrics.model_bytes.labels(source.name).set(0)
        self.slots = list(slots.values())
        for slot in self._to_load(self.slots[0]):
            self._put(slot, self._new_host(slot))

    def named(self, name: str | None) -> Slot | None:
        by_alias = {slot.source.alias: slot for slot in self.slots if slot.source.alias}
        return (by_alias | {slot.source.name: slot for slot in self.slots}).get(name or "")

    def find(self, name: str | None, task: Task = "generation") -> Slot:
        """Clients have names built in, so the only model for a task answers to any."""
        able = [slot for slot in self.slots if slot.source.task == task]
        names = listed(slot.source.name for slot in able)
        if not able:
            message = f"This server has no model for {task}. Name one after `lowbit-llm serve`."
            raise ApiError(400, message, "model")
        if (slot := self.named(name)) is None:
            if len(able) == 1 or not name:
                return able[0]
            message = f"The model {name!r:.200} does not exist. This server has: {names}."
            raise ApiError(404, message, "model", "model_not_found")
        if slot not in able:
            message = f"{name} is a model for {slot.source.task}. For {task}, use: {names}."
            raise ApiError(400, message, "model")
        return slot

    @asynccontextmanager
    async def use(self, name: str | None, task: Task = "generation") -> AsyncIterator[Any]:
        """The Host or Retriever that a request names. It stays loaded while it has open jobs."""
        slot, most = self.find(name, task), self.settings.max_streams + self.settings.max_queue
        if slot.waiting + slot.users * (task != "generation") >= most:
            message = f"The server holds {most} requests for a model at most. Try again later."
            raise ApiError(429, message, code="rate_limit_exceeded")
        if slot.is_leaving:
            await self._wait_for_load(slot)
        while slot.host is None:
            await self._wait_for_load(slot)
        slot.last_use = (slot.base or slot).last_use = time.monotonic()
        slot.users += 1
        try:
            yield slot.host
        finally:
            slot.users -= 1

    async def _wait_for_load(self, slot: Slot) -> None:
        slot.loading = slot.loading or asyncio.create_task(self._load(slot))
        slot.waiting += 1
        try:
            await asyncio.shield(slot.loading)
        finally:
            slot.waiting -= 1

    def _to_load(self, slot: Slot) -> list[Slot]:
        return [each for each in (slot.base, slot) if each is not None and each.host is None]

    async def _load(self, slot: Slot) -> None:
        try:
            async with self._turn:
                for each in self._to_load(slot):
                    await self._make_room(slot)
                    self._put(each, await self._loaded(each))
        finally:
            slot.loading = None

    async def _loaded(self, slot: Slot) -> Any:
        loading = in_background(lambda: self._new_host(slot))
        while not loading.done():
            await asyncio.sleep(_POLL_SECONDS)
            self.worker.require_running()
        if (error := loading.exception()) is not None:
            logger.error("%s did not load.", slot.source.name, exc_info=error)
            message = f"{slot.source.name} did not load. {type(error).__name__}: {error!s:.500}"
            raise ApiError(503, message, "model")
        return loading.result()

    def _new_host(self, slot: Slot) -> Any:
        source, settings = slot.source, self.settings
        loaded = source.load(slot.base.host.generator) if slot.base else source.load()
        if source.task != "generation":
            return loaded
        limits = settings.max_streams, self._cache_budget, settings.prefill_tokens
        scheduler = Scheduler(loaded.model, *limits, self._files)
        engine = Engine(scheduler, settings.max_streams + settings.max_queue, self.worker)
        return Host(source.name, loaded, engine, settings)

    def _put(self, slot: Slot, host: Any) -> None:
        own, shared = _tensor_bytes(host), _tensor_bytes(slot.base.host) if slot.base else {}
        slot.host, slot.nbytes = host, sum(own[address] for address in own.keys() - shared)
        self.metrics.model_bytes.labels(slot.source.name).set(slot.nbytes)
        self.metrics.model_loads.labels(slot.source.name).inc()
        if isinstance(host, Host):
            self._cache_budget = host.engine.scheduler.pool.budget
            self.metrics.cache_budget.set(self._cache_budget)

    @property
    def _budget(self) -> int:
        """The default has room for an embedder or an adapter beside the largest model."""
        largest = max(slot.nbytes * (not slot.source.is_resident) for slot in self.slots)
        default = max(self._free_bytes // 2, largest + self._free_bytes // 10)
        return self.settings.memory_budget or default

    def _victims(self, wanted: Slot) -> list[Slot]:
        """Idle models go first, by their last use. A base takes its adapters with it."""
        loaded = [s for s in self.slots if s.host is not None and not s.source.is_resident]
        families = [
            [each for each in loaded if slot in (each, each.base)]
            for slot in loaded
            if slot not in (wanted, wanted.base)
        ]

        def reluctance(family: list[Slot]) -> tuple[bool, float, int]:
            last_use = max(each.last_use for each in family)
            return any(each.is_busy for each in family), last_use, len(family)

        victims, staying = list[Slot](), {*loaded, *self._to_load(wanted)}
        for family in sorted(families, key=reluctance):
            if sum(slot.nbytes for slot in staying) > self._budget:
                victims += staying.intersection(family)
                staying.difference_update(family)
        return victims

    async def _make_room(self, wanted: Slot) -> None:
        try:
            while True:
                # First of all, so that the requests for which a model was just loaded get it.
                await asyncio.sleep(_POLL_SECONDS)
                self.worker.require_running()
                victims = self._victims(wanted)
                for slot in self.slots:
                    slot.is_leaving = slot in victims
                if not any(slot.is_busy for slot in victims):
                    break
        finally:
            for slot in self.slots:
                slot.is_leaving = False
        for slot in victims:
            if isinstance(slot.host, Host):
                self.worker.remove(slot.host.engine)
            slot.host = None
            self.metrics.model_bytes.labels(slot.source.name).set(0)
        if victims:
            await asyncio.sleep(_POLL_SECONDS)  # their last responses let go of them
            gc.collect()
            return_freed_memory()

    async def start(self) -> None:
        if isinstance(first := self.slots[0].host, Host):
            await first.warm_up()

    def stop(self) -> None:
        """Ends the open replies with an error, and waits for the prompts that are being saved."""
        self.worker.stop()
        if self._files is not None:
            self._files.finish_writing()
