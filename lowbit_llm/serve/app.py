"""The routes, the API key and the limits."""

import asyncio
import json
import secrets
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..batching.scheduler import Scheduler
from ..generation.runtime import LanguageModel
from .engine import Engine
from .exchange import Exchange
from .grammar_trial import STACK_BYTES
from .planner import Planner
from .protocol import ApiError, ChatRequest, CompletionRequest, GenerationRequest, parse
from .responses import Responder

_SMALL_BODY_BYTES = 32 << 10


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


class Service:
    def __init__(self, model: LanguageModel, tokenizer: Any, settings: Settings) -> None:
        self._settings, self._started = settings, int(time.time())
        scheduler = Scheduler(
            model, settings.max_streams, settings.cache_budget, settings.prefill_tokens
        )
        self.token_limit = min(scheduler.token_limit, settings.max_length or scheduler.token_limit)
        self._planner = Planner(model, tokenizer, self.token_limit, settings.drafting)
        # A grammar that passed its trial must fit the stacks of our threads, on any system.
        threading.stack_size(2 * STACK_BYTES)
        # A long text or a schema can take seconds to prepare, which other requests do not wait for.
        self._quick_planning = ThreadPoolExecutor(1, "planner")
        self._slow_planning = ThreadPoolExecutor(2, "slow-planner")
        self._being_planned = 0
        self._watchers: set[asyncio.Task[None]] = set()
        self.engine = Engine(scheduler, settings.max_streams + settings.max_queue)

    async def authorize(self, request: Request) -> None:
        key, given = self._settings.api_key, request.headers.get("authorization", "")
        if key and not secrets.compare_digest(given.encode("latin-1"), f"Bearer {key}".encode()):
            message = "Send the server's API key as 'Authorization: Bearer KEY'."
            raise ApiError(401, message, code="invalid_api_key")

    async def _body(self, request: Request) -> bytes:
        limit, body = self._settings.max_body_bytes, bytearray()
        too_large = ApiError(413, f"The body may have {limit} bytes at most.")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
        except ClientDisconnect:
            raise ApiError(400, "The body was cut short.") from None
        return bytes(body)

    async def _start(
        self, request: GenerationRequest, body_bytes: int = 0
    ) -> tuple[Exchange, Responder]:
        self.engine.require_room(request.replies, self._being_planned)
        has_schema = request.response_format or getattr(request, "tools", None)
        is_slow = has_schema or body_bytes > _SMALL_BODY_BYTES
        planning = self._slow_planning if is_slow else self._quick_planning
        top_logprobs = request.logprobs if isinstance(request, CompletionRequest) else None
        if isinstance(request, ChatRequest) and request.logprobs:
            top_logprobs = request.top_logprobs or 0
        exchange, loop = Exchange(self.engine, top_logprobs), asyncio.get_running_loop()
        self._being_planned += request.replies
        try:
            choices = await loop.run_in_executor(planning, self._planner.plan, request, exchange)
        finally:
            self._being_planned -= request.replies
        exchange.start(choices)
        return exchange, Responder(request, exchange, self._settings.model_name, self._token_bytes)

    def _token_bytes(self, token: int) -> bytes:
        return self._planner.vocabulary.decode_bytes([token])

    async def warm_up(self) -> None:
        _, responder = await self._start(CompletionRequest(prompt=[0], max_tokens=2))
        await responder.whole()

    def _cancel_on_disconnect(self, request: Request, exchange: Exchange) -> None:
        async def watch() -> None:
            # A finished response counts as a disconnect too.
            while (await request.receive())["type"] != "http.disconnect":
                pass
            exchange.cancel()

        self._watchers.add(task := asyncio.create_task(watch()))
        task.add_done_callback(self._watchers.discard)

    async def _answer(self, http: Request, kind: type[GenerationRequest]) -> Response:
        request = parse(kind, body := await self._body(http))
        exchange, responder = await self._start(request, len(body))
        self._cancel_on_disconnect(http, exchange)
        if not request.stream:
            return JSONResponse(await responder.whole())

        async def events() -> AsyncIterator[str]:
            try:
                async for chunk in responder.chunks():
                    yield f"data: {json.dumps(chunk)}\n\n"
            except ApiError as error:
                yield f"data: {json.dumps(error.body)}\n\n"
            yield "data: [DONE]\n\n"

        headers = {"Cache-Control": "no-cache"}
        return StreamingResponse(events(), headers=headers, media_type="text/event-stream")

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, ChatRequest)

    async def complete(self, request: Request) -> Response:
        return await self._answer(request, CompletionRequest)

    async def model(self, name: str = "") -> dict[str, Any]:
        return {
            "id": self._settings.model_name,
            "object": "model",
            "created": self._started,
            "owned_by": "lowbit_llm",
            "max_model_len": self.token_limit,
        }

    async def models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self.model()]}

    async def health(self) -> dict[str, str]:
        self.engine.require_room(0)
        return {"status": "ok"}

    async def metrics(self) -> Response:
        text = generate_latest(self.engine.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"{error.detail}. See /v1/chat/completions.")
        assert isinstance(error, ApiError)
        self.engine.metrics.refusals.labels(error.status).inc()
        headers = {"Retry-After": "1"} if error.status == 429 else None
        return Response(json.dumps(error.body), error.status, headers, "application/json")


def create_app(model: LanguageModel, tokenizer: Any, settings: Settings) -> FastAPI:
    service = Service(model, tokenizer, settings)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        try:
            await service.warm_up()
            yield
        finally:
            service.engine.stop()

    guarded = APIRouter(dependencies=[Depends(service.authorize)])
    guarded.post("/v1/chat/completions")(service.chat)
    guarded.post("/v1/completions")(service.complete)
    guarded.get("/v1/models")(service.models)
    guarded.get("/v1/models/{name:path}")(service.model)
    guarded.get("/metrics")(service.metrics)
    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.state.engine = service.engine
    app.include_router(guarded)
    app.get("/health")(service.health)
    app.add_exception_handler(ApiError, service.refuse)
    app.add_exception_handler(HTTPException, service.refuse)
    return app
