"""What the routes share: reading a body, and starting the replies that it asks for."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from fastapi import Request as HttpRequest
from starlette.requests import ClientDisconnect

from .exchange import Exchange
from .hosting import Host, Hosts
from .protocol import (
    ApiError,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    Request,
    parse,
)

_SMALL_BODY_BYTES = 32 << 10


class Service:
    def __init__(self, hosts: Hosts) -> None:
        self.hosts = hosts
        # A long text or a schema can take seconds to prepare, which other requests do not wait for.
        self._quick_planning = ThreadPoolExecutor(1, "planner")
        self._slow_planning = ThreadPoolExecutor(2, "slow-planner")
        self._watchers: set[asyncio.Task[None]] = set()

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
        return parse(kind, bytes(body)), len(body)

    async def start(
        self, http: HttpRequest, request: GenerationRequest, body_bytes: int
    ) -> tuple[Exchange, Host]:
        has_schema = request.response_format or getattr(request, "tools", None)
        is_slow = has_schema or body_bytes > _SMALL_BODY_BYTES
        planning = self._slow_planning if is_slow else self._quick_planning
        top_logprobs = request.logprobs if isinstance(request, CompletionRequest) else None
        if isinstance(request, ChatRequest) and request.logprobs:
            top_logprobs = request.top_logprobs or 0
        async with self.hosts.use(request.model) as host:
            host.engine.require_room(request.replies, host.being_planned)
            exchange, loop = Exchange(host.engine, top_logprobs), asyncio.get_running_loop()
            host.being_planned += request.replies
            try:
                choices = await loop.run_in_executor(planning, host.planner.plan, request, exchange)
            finally:
                host.being_planned -= request.replies
            exchange.start(choices)
        self._cancel_on_disconnect(http, exchange)
        return exchange, host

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
