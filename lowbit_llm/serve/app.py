"""The application: its routes, the API key and the shape of errors."""

import json
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import Response
from starlette.exceptions import HTTPException

from ..generation.runtime import LanguageModel
from .hosting import Hosts
from .protocol import ApiError
from .request_log import RequestLog
from .routes import completions, messages, responses, retrieval, status, tokens
from .service import Service, service_of
from .settings import Generator, Settings, Source

__all__ = ["Settings", "app_for", "create_app"]

_GUARDED = completions, messages, responses, retrieval, status, tokens


async def _authorize(http: Request) -> None:
    key = service_of(http).hosts.settings.api_key
    scheme, _, bearer = http.headers.get("authorization", "").partition(" ")
    given = bearer if scheme.lower() == "bearer" else "", http.headers.get("x-api-key", "")
    if key and not any(secrets.compare_digest(k.encode("latin-1"), key.encode()) for k in given):
        message = "Send the server's API key as 'Authorization: Bearer KEY' or as 'x-api-key: KEY'."
        raise ApiError(401, message, code="invalid_api_key")


async def _refuse(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        known = "/v1/chat/completions, /v1/responses and /v1/messages take a POST"
        error = ApiError(error.status_code, f"{error.detail}. {known}.")
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"The request failed. {type(error).__name__}: {error!s:.500}")
    assert isinstance(error, ApiError)
    service_of(http).hosts.metrics.refusals.labels(error.status).inc()
    http.state.note = str(error)
    is_anthropic = "/v1/messages" in http.scope["path"] or "anthropic-version" in http.headers
    body = messages.error_body(error) if is_anthropic else error.body
    headers = {"Retry-After": "1"} if error.status == 429 else None
    return Response(json.dumps(body), error.status, headers, "application/json")


def app_for(hosts: Hosts) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        try:
            await hosts.start()
            yield
        finally:
            hosts.stop()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.state.service, app.state.hosts = Service(hosts), hosts
    for module in _GUARDED:
        app.include_router(module.router, dependencies=[Depends(_authorize)])
    app.include_router(status.open_router)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    if origins := hosts.settings.cors:
        app.add_middleware(CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(RequestLog)
    return app


def create_app(model: LanguageModel, tokenizer: Any, settings: Settings) -> FastAPI:
    """For one model that is loaded already."""
    generator = Generator(model, tokenizer, settings.drafting)
    return app_for(Hosts([Source(settings.model_name, "generation", lambda: generator)], settings))
