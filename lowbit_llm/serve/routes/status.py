"""The list of models, health and metrics."""

from datetime import datetime, timezone
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ..hosting import Hosts, Slot
from ..service import service_of

router = APIRouter()
open_router = APIRouter()  # needs no key


def _card(hosts: Hosts, slot: Slot) -> dict[str, Any]:
    """With the fields of OpenAI and of Anthropic."""
    source = slot.source
    return {
        "id": source.name,
        "object": "model",
        "created": hosts.started,
        "owned_by": "lowbit_llm",
        "type": "model",
        "display_name": source.name,
        "created_at": datetime.fromtimestamp(hosts.started, timezone.utc).isoformat(),
        "task": source.task,
        "parent": source.base and source.base.name,
        "loaded": slot.host is not None,
        "max_model_len": slot.host and slot.host.token_limit,
    }


@router.get("/v1/models/{name:path}")
async def model(http: Request, name: str = "") -> dict[str, Any]:
    hosts = service_of(http).hosts
    tasks = [slot.source.task for slot in hosts.slots]
    task = "generation" if "generation" in tasks else tasks[0]
    return _card(hosts, hosts.named(name) or hosts.find(name, task))


@router.get("/v1/models")
async def models(http: Request) -> dict[str, Any]:
    hosts = service_of(http).hosts
    cards = [_card(hosts, slot) for slot in hosts.slots]
    paging = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
    return {"object": "list", "data": cards} | paging


@router.get("/metrics")
async def metrics(http: Request) -> Response:
    text = generate_latest(service_of(http).hosts.metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@open_router.get("/health")
async def health(http: Request) -> dict[str, str]:
    service_of(http).hosts.worker.require_running()
    return {"status": "ok"}
