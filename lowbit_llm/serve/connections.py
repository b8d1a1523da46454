"""uvicorn, with limits on how long a client can hold a connection or delay the end."""

import asyncio
import socket
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

_CHECK_SECONDS = 1.0
# In checks, so that a pause of the event loop does not count against a client.
_PATIENCE, _SHORT_PATIENCE = 30, 5
_CROWD = 256


class _Connection(H11Protocol):
    """Closes when the client neither finishes its request nor reads its response."""

    _is_ending = False

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._check(None, 0)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        self._is_ending = True
        super().shutdown()

    def _check(self, earlier: object, stalls: int) -> None:
        unsent = self.transport.get_write_buffer_size()
        is_clients_turn = unsent or self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        # Each request has its own cycle. Bytes of a request are no progress: they may trickle.
        state = self.cycle, unsent
        stalls = stalls + 1 if is_clients_turn and state == earlier else 0
        is_pressed = self._is_ending or len(self.connections) > _CROWD
        if stalls >= (_SHORT_PATIENCE if is_pressed else _PATIENCE):
            self.transport.abort()
        else:
            self._next_check = self.loop.call_later(_CHECK_SECONDS, self._check, state, stalls)


class Server(uvicorn.Server):
    def __init__(self, app: Any, drain_seconds: float, end_replies: Callable[[], None]) -> None:
        """After a signal, replies have `drain_seconds` to finish, or until a second signal."""
        config = uvicorn.Config(
            app,
            http=_Connection,
            ws="none",
            log_level="warning",
            lifespan="on",
            timeout_graceful_shutdown=int(drain_seconds) + 5,  # for requests still being planned
        )
        super().__init__(config)
        self._drain_seconds, self._end_replies = drain_seconds, end_replies

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:
            self._drain_seconds = 0
        else:
            super().handle_exit(sig, frame)

    async def _end_in_time(self) -> None:
        start = time.monotonic()
        while time.monotonic() - start < self._drain_seconds:
            await asyncio.sleep(_CHECK_SECONDS / 10)
        self._end_replies()
        await asyncio.sleep(_CHECK_SECONDS)  # for clients to hear why
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        ending = asyncio.create_task(self._end_in_time())
        await super().shutdown(sockets)
        ending.cancel()
