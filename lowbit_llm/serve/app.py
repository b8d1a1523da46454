"""The application: its routes, the API key and the shape of errors."""

import json
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.responses import Response
from starlette.exceptions import HTTPException

from ..generation.runtime import LanguageModel
from .hosting import Hosts
from .protocol import ApiError
from .routes import completions, retrieval, status
from .service import Service, service_of
from .settings import Generator, Settings, Source

__all__ = ["Settings", "app_for", "create_app"]

_GUARDED = completions, retrieval, status


async def _authorize(http: Request) -> None:
    key, given = service_of(http).hosts.settings.api_key, http.headers.get("authorization", "")
    if key and not secrets.compare_digest(given.encode("latin-1"), f"Bearer {key}".encode()):
        message = "Send the server's API key as 'Authorization: Bearer KEY'."
        raise ApiError(401, message, code="invalid_api_key")


async def _refuse(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}. See /v1/chat/completions.")
    assert isinstance(error, ApiError)
    service_of(http).hosts.metrics.refusals.labels(error.status).inc()
    headers = {"Retry-After": "1"} if error.status == 429 else None
    return Response(json.dumps(error.body), error.status, headers, "application/json")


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
    app.add_exception_handler(ApiError, _refuse)
    app.add_exception_handler(HTTPException, _refuse)
    return app


def create_app(model: LanguageModel, tokenizer: Any, settings: Settings) -> FastAPI:
    """For one model that is loaded already."""
    generator = Generator(model, tokenizer, settings.drafting)
    return app_for(Hosts([Source(settings.model_name, "generation", lambda: generator)], settings))
