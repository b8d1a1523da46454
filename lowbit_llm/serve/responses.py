"""OpenAI's response objects, whole and in chunks."""

import time
import uuid
from collections.abc import AsyncIterator, Callable
from itertools import chain
from typing import Any

from ..syntax.reader import Delta
from .exchange import Exchange, Scored, Update
from .protocol import ChatRequest, GenerationRequest

Json = dict[str, Any]


def _joined(deltas: list[Delta]) -> Delta:
    parts: dict[str, list[Any]] = {}
    for delta in deltas:
        for name, value in delta.items():
            parts.setdefault(name, []).append(value)
    return {
        name: list(chain(*values)) if name == "tool_calls" else "".join(values)
        for name, values in parts.items()
    }


class Responder:
    def __init__(
        self,
        request: GenerationRequest,
        exchange: Exchange,
        model_name: str,
        token_bytes: Callable[[int], bytes],
    ) -> None:
        self._request, self._exchange, self._token_bytes = request, exchange, token_bytes
        self._is_chat = isinstance(request, ChatRequest)
        self._offsets = [len(choice.echo) for choice in exchange.choices]
        kind = "chat.completion" + (".chunk" if request.stream else "")
        self._envelope = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }

    def _scored(self, token: int, logprob: float) -> Json:
        data = self._token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    def _logprobs(self, index: int, steps: list[list[Scored]]) -> Json:
        entries = [
            self._scored(*chosen) | {"top_logprobs": [self._scored(*each) for each in top]}
            for chosen, *top in steps
        ]
        if self._is_chat:
            return {"content": entries}
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(entry["token"])
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {each["token"]: each["logprob"] for each in entry["top_logprobs"]}
                for entry in entries
            ],
            "text_offset": offsets,
        }

    def _choice(self, updates: list[Update]) -> Json:
        index, steps = updates[0].index, [each.logprobs for each in updates if each.logprobs]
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
        done = [choice.job.completion for choice in self._exchange.choices]
        prompts = done[:: self._request.n or 1]
        read = sum(each.prompt_tokens for each in prompts)
        written = sum(len(each.token_ids) for each in done)
        accepted = sum(each.speculation.accepted for each in done)
        rejected = sum(each.speculation.drafted for each in done) - accepted
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(p.cached_tokens for p in prompts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": rejected,
            },
        }

    async def whole(self) -> Json:
        by_choice: list[list[Update]] = [[] for _ in self._exchange.choices]
        async for update in self._exchange.updates():
            by_choice[update.index].append(update)
        choices = list(map(self._choice, by_choice))
        return self._envelope | {"choices": choices, "usage": self._usage()}

    async def chunks(self) -> AsyncIterator[Json]:
        for index in range(len(self._exchange.choices) if self._is_chat else 0):
            opening = Update(index, [{"role": "assistant", "content": ""}])
            yield self._envelope | {"choices": [self._choice([opening])]}
        async for update in self._exchange.updates():
            shown = update.progress if self._request.return_progress else None
            if shown or update.deltas or update.logprobs or update.finish_reason:
                chunk = self._envelope | {"choices": [self._choice([update])]}
                yield chunk | ({"prompt_progress": shown} if shown else {})
        if self._request.stream_options and self._request.stream_options.include_usage:
            yield self._envelope | {"choices": [], "usage": self._usage()}
