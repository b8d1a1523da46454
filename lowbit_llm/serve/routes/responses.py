"""OpenAI's Responses API."""

import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from itertools import count

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response
from pydantic_core import to_json

from ..blocks import Block, Stage, block_changes
from ..event_stream import event_stream, named_event
from ..exchange import Exchange, Step
from ..fields import ApiError, Json
from ..response_store import MOST_BYTES, MOST_RESPONSES, unpack
from ..service import Service, service_of
from .completions import TokenBytes, logprob_entry
from .responses_request import ResponsesRequest
from .responses_tools import Toolbox

router = APIRouter()

_PREFIXES = {"content": "msg", "reasoning_content": "rs", "tool_calls": "fc"}
# For each type of call: the stem of its events' names, and the key of what they carry.
_CALL_EVENTS = {
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
# An item's id is its kind, its response's key and its index, so a reference to it can be found.
_KEY_LENGTH = 32


class _Responder:
    def __init__(
        self,
        request: ResponsesRequest,
        exchange: Exchange,
        model: str,
        toolbox: Toolbox,
        token_bytes: TokenBytes,
        keep: Callable[[Json], None],
    ) -> None:
        self._exchange, self._toolbox, self._token_bytes = exchange, toolbox, token_bytes
        self._keep, self._key, self._numbers = keep, uuid.uuid4().hex, count()
        # Most clients that ask for a summary of the reasoning show nothing else.
        self._as_summary = request.reasoning.summary is not None
        self.response: Json = request.settings() | {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    @property
    def _is_cut(self) -> bool:
        return self._exchange.finish_reasons == ["length"]

    def _logprobs(self, steps: list[Step]) -> list[Json]:
        return [logprob_entry(step, self._token_bytes) for step in steps]

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning_content":
            return {
                "type": "summary_text" if self._as_summary else "reasoning_text",
                "text": block.text,
            }
        logprobs = self._logprobs([step for steps in block.steps for step in steps])
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _id(self, block: Block) -> str:
        return f"{_PREFIXES[block.kind]}_{self._key}{block.index}"

    def _item(self, block: Block, is_done: bool) -> Json:
        is_cut = block.is_last and self._is_cut and not block.call
        status = "in_progress" if not is_done else "incomplete" if is_cut else "completed"
        item = {"id": self._id(block), "status": status}
        if block.call:
            return item | self._toolbox.call_item(block.call, block.text)
        parts = [self._part(block)] if is_done else []
        if block.kind == "content":
            return item | {"type": "message", "role": "assistant", "content": parts}
        shown = {"summary": parts} if self._as_summary else {"summary": [], "content": parts}
        return item | {"type": "reasoning"} | shown

    def _call_events(self, stage: Stage, block: Block) -> Iterator[tuple[str, Json]]:
        item = self._toolbox.call_item(block.call, block.text)
        if stage != "open" and item["type"] in _CALL_EVENTS:
            stem, key = _CALL_EVENTS[item["type"]]
            if stage == "grow":
                yield f"{stem}.delta", {"delta": item[key]}
            else:
                yield f"{stem}.done", {key: item[key], "name": item["name"]}

    def _text_events(self, stage: Stage, block: Block) -> Iterator[tuple[str, Json]]:
        part, text, place = "content_part", "output_text", {"content_index": 0}
        if block.kind != "content" and self._as_summary:
            part, text, place = (
                "reasoning_summary_part",
                "reasoning_summary_text",
                {"summary_index": 0},
            )
        elif block.kind != "content":
            text = "reasoning_text"
        if stage == "open":
            yield f"{part}.added", place | {"part": self._part(block)}
        elif stage == "grow":
            scored = (
                {"logprobs": self._logprobs(block.steps[-1])} if block.kind == "content" else {}
            )
            yield f"{text}.delta", place | {"delta": block.pieces[-1]} | scored
        else:
            whole = self._part(block)
            yield f"{text}.done", place | {k: whole[k] for k in whole.keys() & {"text", "logprobs"}}
            yield f"{part}.done", place | {"part": whole}

    def _finish(self) -> None:
        usage, [reasoning] = self._exchange.usage(), self._exchange.reasoning_tokens
        self.response |= {
            "status": "incomplete" if self._is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self._is_cut else None,
            "completed_at": int(time.time()),
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.generated,
                "output_tokens_details": {"reasoning_tokens": reasoning},
                "total_tokens": usage.prompt + usage.generated,
            },
        }
        if self.response["store"] and self._exchange.finish_reasons != ["cancelled"]:
            self._keep(self.response)

    async def events(self) -> AsyncIterator[tuple[str, Json]]:
        """After them, `response` is whole."""
        for name in ("created", "in_progress"):
            yield name, {"response": self.response}
        async for stage, block in block_changes(self._exchange):
            place = {"output_index": block.index}
            if stage == "open":
                yield "output_item.added", place | {"item": self._item(block, False)}
            for name, event in (self._call_events if block.call else self._text_events)(
                stage, block
            ):
                yield name, place | {"item_id": self._id(block)} | event
            if stage == "close":
                self.response["output"].append(item := self._item(block, True))
                yield "output_item.done", place | {"item": item}
        self._finish()
        yield self.response["status"], {"response": self.response}

    def _line(self, name: str, event: Json) -> str:
        head = {"type": f"response.{name}", "sequence_number": next(self._numbers)}
        return named_event(head | event)

    def sign_of_life(self) -> str:
        """Codex counts only events, and no comments."""
        return self._line("in_progress", {"response": self.response})

    async def lines(self) -> AsyncIterator[str]:
        try:
            async for name, event in self.events():
                yield self._line(name, event)
        except ApiError as error:
            code = "server_error" if error.status >= 500 else "invalid_prompt"
            self.response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
            yield self._line("failed", {"response": self.response})


def _stored(service: Service, id: str, param: str | None = None) -> bytes:
    """`param` is the field of the body that has the id, if that is not in the path."""
    if (data := service.responses.find(id)) is None:
        message = (
            f"The response {id!r:.130} was not found. The server keeps the last {MOST_RESPONSES}, "
            f"within {MOST_BYTES >> 20} MiB, until it ends. Send the whole conversation."
        )
        code = "previous_response_not_found" if param else None
        raise ApiError(400 if param else 404, message, param, code)
    return data


async def _conversation(
    service: Service, request: ResponsesRequest, size: int
) -> tuple[list[Json], int]:
    """The stored items and the request's own, and about how many bytes they have."""
    outputs: dict[str, list[Json]] = {}

    async def load(id: str, param: str) -> list[Json]:
        data = _stored(service, id, param)
        response, earlier = await service.compute(len(data), unpack, data)
        outputs[id] = response["output"]
        return earlier

    items, limit = list[Json](), service.hosts.settings.max_body_bytes
    if (previous := request.previous_response_id) is not None:
        items = await load(previous, "previous_response_id") + outputs[previous]
        size += len(to_json(items))
    for item in request.input:
        kind = item.get("type") or (
            "item_reference" if item.keys() <= {"id", "type"} else "message"
        )
        if kind == "item_reference":
            id = str(item.get("id"))
            owner = f"resp_{id.partition('_')[2][:_KEY_LENGTH]}"
            if owner not in outputs and service.responses.find(owner):
                await load(owner, "input")
            if not (found := [each for each in outputs.get(owner, ()) if each["id"] == id]):
                raise ApiError(400, f"The item {id!r:.130} was not found. Send it whole.", "input")
            item, kind, size = found[0], found[0]["type"], size + len(to_json(found))
        if size > limit:
            raise ApiError(413, f"A conversation may have {limit} bytes at most. Start a new one.")
        items.append(item | {"type": kind})
    return items, size


@router.post("/v1/responses")
async def create(http: Request) -> Response:
    service = service_of(http)
    request, size = await service.read(http, ResponsesRequest)
    items, size = await _conversation(service, request, size)
    chat, toolbox = await service.compute(size, request.as_chat, items)
    if toolbox.left_out:
        http.state.note = f"The model is not offered {' and '.join(sorted(toolbox.left_out))}."
    try:
        exchange, host = await service.start(http, chat, size)
    except ApiError as error:
        if (
            request.truncation == "auto"
            and error.body["error"]["code"] == "context_length_exceeded"
        ):
            message = f"{error} This server does not support truncation."
            raise ApiError(400, message, "truncation", "context_length_exceeded") from None
        raise
    keep = partial(service.responses.keep, items=items)
    responder = _Responder(request, exchange, host.name, toolbox, host.planner.token_bytes, keep)
    if request.stream:
        return event_stream(responder.lines(), responder.sign_of_life)
    async for _ in responder.events():
        pass
    return JSONResponse(responder.response)


@router.post("/v1/responses/input_tokens")
async def count_tokens(http: Request) -> Json:
    service = service_of(http)
    request, size = await service.read(http, ResponsesRequest)
    items, _ = await _conversation(service, request, size)
    ids = await service.ask_planner(
        request.model, lambda p: p.chat_tokens(request.as_chat(items)[0])
    )
    return {"object": "response.input_tokens", "input_tokens": len(ids)}


@router.get("/v1/responses/{id}")
async def retrieve(http: Request, id: str) -> Response:
    service = service_of(http)
    data = _stored(service, id)
    if http.query_params.get("stream", "false") != "false":
        raise ApiError(400, "A stored response cannot be streamed again.", "stream")
    return JSONResponse((await service.compute(len(data), unpack, data))[0])


@router.delete("/v1/responses/{id}")
async def delete(http: Request, id: str) -> Json:
    service = service_of(http)
    _stored(service, id)
    service.responses.delete(id)
    return {"id": id, "object": "response.deleted", "deleted": True}
