"""A conversation with a running server, through OpenAI's API. It imports nothing large."""

import argparse
import base64
import http.client
import json
import mimetypes
import os
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from .conversation import Content, Message, Options, Show, read_messages, sampling_options

_CONNECT_SECONDS, _LONGEST_LINE = 5, 16 << 20
_CONTINUATION_TOKENS = 128


def _message_in(body: Any) -> str:
    error = body.get("error", body) if isinstance(body, dict) else body
    return f"{error.get('message', error) if isinstance(error, dict) else error!s:.1000}"


class Remote:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._url = urlsplit(arguments.url if "://" in arguments.url else f"http://{arguments.url}")
        if self._url.scheme not in ("http", "https") or not self._url.hostname:
            raise ValueError(f"--url takes an address such as localhost:8000, not {arguments.url}.")
        self._key = arguments.api_key or os.environ.get("LOWBIT_API_KEY")
        self._model, self._options = arguments.model, sampling_options(arguments)
        self.set_options({"seed": arguments.seed})
        self.history: list[Message] = []
        self._summary: str | None = None

    def _body(self, **fields: Any) -> dict[str, Any]:
        options = dict(self._options)
        if options.pop("do_sample", None) is False:
            options["temperature"] = 0
        if "enable_thinking" in options:
            options["chat_template_kwargs"] = {"enable_thinking": options.pop("enable_thinking")}
        if "max_new_tokens" in options:
            options["max_tokens"] = options.pop("max_new_tokens")
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        return fields | options | streaming | ({"model": self._model} if self._model else {})

    def _events(self, route: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Closing the connection stops the reply."""
        url, where = self._url, self._url.netloc.rpartition("@")[2]
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        with closing(kind(str(url.hostname), url.port, timeout=_CONNECT_SECONDS)) as connection:
            try:
                connection.connect()
                connection.sock.settimeout(None)  # a long prompt takes minutes to read
                path = f"{url.path.rstrip('/') or '/v1'}/{route}"
                connection.request("POST", path, json.dumps(body), headers)
                response = connection.getresponse()
                if response.status != 200:
                    said: Any = response.read(_LONGEST_LINE).decode(errors="replace")
                    with suppress(ValueError):
                        said = json.loads(said)
                    raise ValueError(f"{where} answered {response.status}: {_message_in(said)}")
                while line := response.readline(_LONGEST_LINE):
                    field, _, data = line.partition(b":")
                    if field == b"data" and data.strip() == b"[DONE]":
                        return
                    if field == b"data":
                        if "error" in (event := json.loads(data)):
                            raise ValueError(f"{where} failed: {_message_in(event)}")
                        yield event
            except (OSError, http.client.HTTPException) as error:
                raise OSError(
                    f"No answer from {where} ({error}). Is `lowbit-llm serve` running there?"
                ) from None
        raise OSError(f"{where} ended before the reply did. Is it an OpenAI-compatible server?")

    def _choices(self, route: str, **fields: Any) -> Iterator[dict[str, Any]]:
        start, reason, self._summary = time.perf_counter(), None, None
        for event in self._events(route, self._body(**fields)):
            for choice in event.get("choices") or ():
                reason = choice.get("finish_reason") or reason
                yield choice
            if usage := event.get("usage"):
                new, seconds = usage["completion_tokens"], time.perf_counter() - start
                self._summary = (
                    f"{usage['prompt_tokens']} prompt tokens, {new} new in {seconds:.2f} s"
                )
                self._summary += ", cut short (length)" * (reason == "length")

    def reply(self, question: Content, show: Show, separates_reasoning: bool) -> None:
        messages, text = [*self.history, {"role": "user", "content": question}], ""
        for choice in self._choices("chat/completions", messages=messages):
            delta = choice.get("delta") or {}
            show(delta.get("reasoning_content") or "", True)
            if piece := delta.get("content"):
                text += piece
                self.history = [*messages, {"role": "assistant", "content": text}]
                show(piece, False)

    def summary(self) -> str | None:
        return self._summary

    def continue_text(self, text: str, show: Show) -> None:
        for choice in self._choices("completions", prompt=text, max_tokens=_CONTINUATION_TOKENS):
            show(choice.get("text") or "", False)

    def set_options(self, options: Options) -> None:
        self._options = {n: v for n, v in (self._options | options).items() if v is not None}

    def image_part(self, source: str) -> dict[str, Any]:
        if os.path.isfile(source):
            kind = mimetypes.guess_type(source)[0] or "image/png"
            source = f"data:{kind};base64,{base64.b64encode(Path(source).read_bytes()).decode()}"
        return {"type": "image_url", "image_url": {"url": source}}

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            unfinished.write_text(json.dumps({"version": 1, "messages": self.history}), "utf-8")
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)

    def load_chat(self, path: Path) -> None:
        if (messages := read_messages(path)) is None:
            raise ValueError(f"{path} holds a model's cache, so it opens only without --url.")
        self.history = messages

    def load_model(self, name: str) -> None:
        self._model = name
