"""What the routes share: reading a body, and starting the replies that it asks for."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import Request as HttpRequest
from starlette.requests import ClientDisconnect

from .exchange import Exchange
from .fields import ApiError, Request, parse
from .hosting import Host, Hosts
from .planner import Planner
from .protocol import ChatRequest, GenerationRequest
from .response_store import ResponseStore

Result = TypeVar("Result")
_SMALL_BODY_BYTES = 32 << 10


class Service:
    def __init__(self, hosts: Hosts) -> None:
        self.hosts, self.responses = hosts, ResponseStore()
        # A long text or a schema can take seconds to prepare, which other requests do not wait for.
        self._quick_planning = ThreadPoolExecutor(1, "planner")
        self._slow_planning = ThreadPoolExecutor(2, "slow-planner")
        self._watchers: set[asyncio.Task[None]] = set()

    async def compute(self, size: int, work: Callable[..., Result], *arguments: Any) -> Result:
        """For work that is short if the body is, whose bytes are `size`."""
        if size <= _SMALL_BODY_BYTES:
            return work(*arguments)
        return await asyncio.to_thread(work, *arguments)

    async def read(self, http: HttpRequest, kind: type[Request]) -> tuple[Request, int]:
        """The request, and the bytes of its body."""
        limit, body = self.hosts.settings.max_body_bytes, bytearray()
        too_large = ApiError(413, f"The body may have {limit} bytes at most.")
        if int(http.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async for chunk in http.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
        except ClientDisconnect:
            raise ApiError(400, "The body was cut short.") from None
        return await self.compute(len(body), parse, kind, bytes(body)), len(body)

    async def start(
        self, http: HttpRequest, request: GenerationRequest, body_bytes: int
    ) -> tuple[Exchange, Host]:
        is_slow = bool(request.response_format) or body_bytes > _SMALL_BODY_BYTES
        if isinstance(request, ChatRequest):
            is_slow = is_slow or bool(request.tools or request.image_parts)
        planning = self._slow_planning if is_slow else self._quick_planning
        async with self.hosts.use(request.model) as host:
            http.state.model = host.name
            host.engine.require_room(request.replies, host.being_planned)
            exchange, loop = Exchange(host.engine, request.alternatives), asyncio.get_running_loop()
            host.being_planned += request.replies
            try:
                choices = await loop.run_in_executor(planning, host.planner.plan, request, exchange)
            finally:
                host.being_planned -= request.replies
            exchange.start(choices)
        http.state.exchange = exchange
        self._cancel_on_disconnect(http, exchange)
        return exchange, host

    async def ask_planner(self, model: str | None, ask: Callable[[Planner], Result]) -> Result:
        """For questions about tokens, which start no reply."""
        async with self.hosts.use(model) as host:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._slow_planning, ask, host.planner)

    def _cancel_on_disconnect(self, http: HttpRequest, exchange: Exchange) -> None:
        async def watch() -> None:
            # A finished response counts as a disconnect too.
            while (await http.receive())["type"] != "http.disconnect":
                pass
            exchange.cancel()

        self._watchers.add(task := asyncio.create_task(watch()))
        task.add_done_callback(self._watchers.discard)


def service_of(http: HttpRequest) -> Service:
    return http.app.state.service  # type: ignore[no-any-return]
