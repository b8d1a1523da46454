"""OpenAI's completions, of chats and of texts."""

import asyncio
import codecs
import math
import time
import uuid
from collections.abc import AsyncIterator, Callable
from itertools import chain
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from ..event_stream import data_line, event_stream
from ..exchange import Exchange, Step, Update
from ..fields import ApiError, Json
from ..protocol import ChatRequest, CompletionRequest, GenerationRequest
from ..service import service_of

router = APIRouter()
TokenBytes = Callable[[int], bytes]


def logprob_entry(step: Step, token_bytes: TokenBytes) -> Json:
    def scored(token: int, logprob: float) -> Json:
        data = token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    return scored(*step[0]) | {"top_logprobs": [scored(*each) for each in step[1:]]}


def _joined(deltas: list[Json]) -> Json:
    parts: dict[str, list[Any]] = {}
    for delta in deltas:
        for name, value in delta.items():
            parts.setdefault(name, []).append(value)
    return {
        name: list(chain(*values)) if name == "tool_calls" else "".join(values)
        for name, values in parts.items()
    }


class _TextLogprobs:
    """The form of logprobs for a text, which says where in it each token starts."""

    def __init__(self, echo: str, echoed_tokens: int, token_bytes: TokenBytes) -> None:
        self._echo, self._echoed_tokens, self._token_bytes = echo, echoed_tokens, token_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def _place(self, token: int) -> int:
        start = self._offset if self._echoed_tokens > 0 else max(self._offset, len(self._echo))
        text = self._decoder.decode(self._token_bytes(token))
        if self._echoed_tokens > 0:  # a tokenizer may have added a first token, or a space
            shown = (each for each in (text, text[1:]) if self._echo.startswith(each, start))
            text = next(shown, "")
        self._offset, self._echoed_tokens = start + len(text), self._echoed_tokens - 1
        return start

    def of(self, steps: list[Step]) -> Json:
        listed: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for step in steps:
            entry, top = logprob_entry(step, self._token_bytes), Json()
            for each in entry["top_logprobs"]:  # parts of characters all have the same text
                top.setdefault(each["token"], each["logprob"])
            is_scored = not math.isnan(entry["logprob"])
            listed["tokens"].append(entry["token"])
            listed["token_logprobs"].append(entry["logprob"] if is_scored else None)
            listed["top_logprobs"].append(top if is_scored else None)
            listed["text_offset"].append(self._place(step[0][0]))
        return listed


class _Responder:
    def __init__(
        self, request: GenerationRequest, exchange: Exchange, model: str, token_bytes: TokenBytes
    ) -> None:
        self._request, self._exchange, self._token_bytes = request, exchange, token_bytes
        self._is_chat = isinstance(request, ChatRequest)
        self._text_logprobs = [
            _TextLogprobs(c.echo, c.job.scores_prompt * c.job.completion.prompt_tokens, token_bytes)
            for c in exchange.choices
        ]
        kind = "chat.completion" + (".chunk" if request.stream else "")
        self._envelope = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def _logprobs(self, index: int, steps: list[Step]) -> Json:
        if self._is_chat:
            return {"content": [logprob_entry(step, self._token_bytes) for step in steps]}
        return self._text_logprobs[index].of(steps)

    def _choice(self, updates: list[Update]) -> Json:
        index, steps = updates[0].index, [step for each in updates for step in each.steps]
        message = _joined([delta for update in updates for delta in update.deltas])
        choice = {
            "index": index,
            "logprobs": self._logprobs(index, steps) if steps else None,
            "finish_reason": updates[-1].finish_reason,
        }
        if not self._is_chat:
            return choice | {"text": message.get("content", "")}
        if self._request.stream:
            return choice | {"delta": message}
        for call in message.get("tool_calls", ()):
            del call["index"]
        empty = {"role": "assistant", "content": None if "tool_calls" in message else ""}
        return choice | {"message": empty | message}

    def _usage(self) -> Json:
        usage = self._exchange.usage()
        drafts = [choice.job.completion.speculation for choice in self._exchange.choices]
        accepted = sum(each.accepted for each in drafts)
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {
                "reasoning_tokens": sum(self._exchange.reasoning_tokens),
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": sum(each.drafted for each in drafts) - accepted,
            },
        }

    async def whole(self) -> Response:
        by_choice: list[list[Update]] = [[] for _ in self._exchange.choices]
        async for update in self._exchange.updates():
            by_choice[update.index].append(update)

        def response() -> Response:
            choices = list(map(self._choice, by_choice))
            return JSONResponse(self._envelope | {"choices": choices, "usage": self._usage()})

        # The logprobs of many long prompts take seconds to write.
        is_long = self._request.alternatives is not None
        return await asyncio.to_thread(response) if is_long else response()

    async def _chunks(self) -> AsyncIterator[Json]:
        for index in range(len(self._exchange.choices) if self._is_chat else 0):
            opening = Update(index, [{"role": "assistant", "content": ""}])
            yield self._envelope | {"choices": [self._choice([opening])]}
        async for update in self._exchange.updates():
            shown = update.progress if self._request.return_progress else None
            if shown or update.deltas or update.steps or update.finish_reason:
                chunk = self._envelope | {"choices": [self._choice([update])]}
                yield chunk | ({"prompt_progress": shown} if shown else {})
        if self._request.stream_options and self._request.stream_options.include_usage:
            yield self._envelope | {"choices": [], "usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        try:
            async for chunk in self._chunks():
                yield data_line(chunk)
        except ApiError as error:
            yield data_line(error.body)
        yield "data: [DONE]\n\n"


async def _answer(http: Request, kind: type[GenerationRequest]) -> Response:
    service = service_of(http)
    request, size = await service.read(http, kind)
    exchange, host = await service.start(http, request, size)
    responder = _Responder(request, exchange, host.name, host.planner.token_bytes)
    if request.stream:
        return event_stream(responder.events(), lambda: ": ping\n\n")
    return await responder.whole()


@router.post("/v1/chat/completions")
async def chat(http: Request) -> Response:
    return await _answer(http, ChatRequest)


@router.post("/v1/completions")
async def complete(http: Request) -> Response:
    return await _answer(http, CompletionRequest)
