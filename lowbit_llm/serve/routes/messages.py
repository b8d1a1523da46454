"""Anthropic's Messages API."""

import json
import uuid
from collections.abc import AsyncIterator

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from ..blocks import Block, block_changes
from ..event_stream import event_stream, named_event
from ..exchange import Exchange
from ..fields import ApiError, Json
from ..service import service_of
from .messages_request import MessagesRequest

router = APIRouter()

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# For each kind of block: its type, and the type and the key of its deltas.
_NAMES = {
    "content": ("text", "text_delta", "text"),
    "reasoning_content": ("thinking", "thinking_delta", "thinking"),
    "tool_calls": ("tool_use", "input_json_delta", "partial_json"),
}
# Clients send reasoning back only if it has a signature. Ours is never checked.
_SIGNATURE = "dW5zaWduZWQ="


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    details = {"details": {"error_code": code}} if (code := error.body["error"]["code"]) else {}
    return {"type": "error", "error": {"type": kind, "message": str(error)} | details}


def _content(block: Block) -> Json:
    """As far as it has grown."""
    kind, _, key = _NAMES[block.kind]
    if block.call:
        name, arguments = block.call["function"]["name"], json.loads(block.text or "{}")
        return {"type": kind, "id": block.call["id"], "name": name, "input": arguments}
    signed = {"signature": _SIGNATURE if block.pieces else ""} if kind == "thinking" else {}
    return {"type": kind, key: block.text} | signed


class _Responder:
    def __init__(self, request: MessagesRequest, exchange: Exchange, model: str) -> None:
        self._request, self._exchange = request, exchange
        self.message: Json = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(exchange.usage().prompt, 0, 0),
        }

    def _usage(self, prompt: int, cached: int, generated: int) -> Json:
        return {
            "input_tokens": prompt - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": generated,
        }

    def _ending(self) -> Json:
        [reason], stop = self._exchange.finish_reasons, self._exchange.choices[0].reader.stop_string
        if reason == "length":
            has_all = self._exchange.usage().generated == self._request.max_tokens
            reason = "max_tokens" if has_all else "model_context_window_exceeded"
        else:
            reason = (
                "tool_use" if reason == "tool_calls" else "stop_sequence" if stop else "end_turn"
            )
        return {"stop_reason": reason, "stop_sequence": stop if reason == "stop_sequence" else None}

    async def events(self) -> AsyncIterator[Json]:
        """After them, `message` is whole."""
        yield {"type": "message_start", "message": self.message}
        async for stage, block in block_changes(self._exchange):
            kind, delta_type, key = _NAMES[block.kind]
            place, grown = {"index": block.index}, {"type": "content_block_delta"}
            if stage == "open":
                yield {"type": "content_block_start", **place, "content_block": _content(block)}
            elif stage == "grow":
                yield grown | place | {"delta": {"type": delta_type, key: block.pieces[-1]}}
            else:
                if kind == "thinking":
                    signature = {"type": "signature_delta", "signature": _SIGNATURE}
                    yield grown | place | {"delta": signature}
                self.message["content"].append(_content(block))
                yield {"type": "content_block_stop", **place}
        ending, usage = self._ending(), {"usage": self._usage(*self._exchange.usage())}
        self.message |= ending | usage
        yield {"type": "message_delta", "delta": ending} | usage
        yield {"type": "message_stop"}

    async def lines(self) -> AsyncIterator[str]:
        try:
            async for event in self.events():
                yield named_event(event)
        except ApiError as error:
            yield named_event(error_body(error))


@router.post("/v1/messages")
async def create(http: Request) -> Response:
    service = service_of(http)
    request, size = await service.read(http, MessagesRequest)
    if request.max_tokens is None:
        raise ApiError(400, "max_tokens: Field required.", "max_tokens")
    exchange, host = await service.start(http, await service.compute(size, request.as_chat), size)
    responder = _Responder(request, exchange, host.name)
    if request.stream:
        return event_stream(responder.lines(), lambda: named_event({"type": "ping"}))
    async for _ in responder.events():
        pass
    return JSONResponse(responder.message)


@router.post("/v1/messages/count_tokens")
async def count_tokens(http: Request) -> Json:
    service = service_of(http)
    request, _ = await service.read(http, MessagesRequest)
    ids = await service.ask_planner(request.model, lambda p: p.chat_tokens(request.as_chat()))
    return {"input_tokens": len(ids)}
