"""OpenAI's completions, of chats and of texts."""

import json
from collections.abc import AsyncIterator

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

from ..protocol import ApiError, ChatRequest, CompletionRequest, GenerationRequest
from ..responses import Responder
from ..service import service_of

router = APIRouter()


async def _answer(http: Request, kind: type[GenerationRequest]) -> Response:
    service = service_of(http)
    request, size = await service.read(http, kind)
    exchange, host = await service.start(http, request, size)
    responder = Responder(
        request, exchange, host.name, lambda token: host.planner.vocabulary.decode_bytes([token])
    )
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


@router.post("/v1/chat/completions")
async def chat(http: Request) -> Response:
    return await _answer(http, ChatRequest)


@router.post("/v1/completions")
async def complete(http: Request) -> Response:
    return await _answer(http, CompletionRequest)
