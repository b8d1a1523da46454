"""A line for each request. It has neither the prompt nor the key."""

import logging
import os
import queue
import threading
import time
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger("lowbit_llm.serve.requests")
_POLLED = "/health", "/metrics"
_MOST_WAITING_LINES = 1000


def _details(state: dict[str, Any]) -> list[str]:
    """Routes leave these in the request's state."""
    details, exchange = [], state.get("exchange")
    if "model" in state:
        details.append(f"model={state['model']}")
    if usage := exchange.usage() if exchange else state.get("usage"):
        details.append("prompt={} cached={} generated={}".format(*usage))
    if exchange:
        if exchange.first_token_seconds is not None:
            details.append(f"first_token={exchange.first_token_seconds:.2f}s")
        reasons = {reason or "cancelled" for reason in exchange.finish_reasons}
        details.append(f"finish={','.join(sorted(reasons))}")
    if "note" in state:
        details.append(repr(state["note"][:200]))
    return details


class RequestLog:
    """A middleware. It writes when the response has ended, however long that streams."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status, state = time.perf_counter(), 500, scope.setdefault("state", {})

        async def watched(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, watched)
        finally:
            if status != 200 or scope["path"] not in _POLLED:
                client = (scope.get("client") or "-")[0]
                request = f"{client} {scope['method']} {quote(scope['path'][:200])} {status}"
                seconds = f"{time.perf_counter() - start:.2f}s"
                logger.info("%s", " ".join([request, seconds, *_details(state)]))


class _Stderr(logging.Handler):
    """Drops lines while nobody reads them, where a full pipe would stop the event loop."""

    def __init__(self) -> None:
        super().__init__()
        self._lines = queue.Queue[str](_MOST_WAITING_LINES)
        threading.Thread(target=self._write, name="request-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(self.format(record))

    def _write(self) -> None:
        with suppress(OSError):
            while True:
                os.write(2, f"{self._lines.get()}\n".encode(errors="replace"))


def log_requests_to_stderr() -> None:
    handler = _Stderr()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
