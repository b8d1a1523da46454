"""The list of models, health and metrics."""

from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ..service import service_of

router = APIRouter()
open_router = APIRouter()  # needs no key


@router.get("/v1/models/{name:path}")
async def model(http: Request, name: str = "") -> dict[str, Any]:
    hosts = service_of(http).hosts
    return {
        "id": hosts.only.name,
        "object": "model",
        "created": hosts.started,
        "owned_by": "lowbit_llm",
        "max_model_len": hosts.only.token_limit,
    }


@router.get("/v1/models")
async def models(http: Request) -> dict[str, Any]:
    return {"object": "list", "data": [await model(http)]}


@router.get("/metrics")
async def metrics(http: Request) -> Response:
    text = generate_latest(service_of(http).hosts.metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@open_router.get("/health")
async def health(http: Request) -> dict[str, str]:
    service_of(http).hosts.only.engine.require_room(0)
    return {"status": "ok"}
