"""Server-sent events."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable

from fastapi.responses import StreamingResponse

from .fields import Json

# A long prompt, or a long tool call, takes minutes on a CPU. Clients give up on a silent stream.
_SILENT_SECONDS = 10.0


def data_line(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


def named_event(data: Json) -> str:
    return f"event: {data['type']}\n{data_line(data)}"


def event_stream(events: AsyncIterator[str], sign_of_life: Callable[[], str]) -> StreamingResponse:
    async def kept_alive() -> AsyncIterator[str]:
        while True:
            coming = asyncio.ensure_future(anext(events, ""))
            try:
                while not (await asyncio.wait([coming], timeout=_SILENT_SECONDS))[0]:
                    yield sign_of_life()
            finally:
                coming.cancel()
            if not (event := coming.result()):
                return
            yield event

    headers = {"Cache-Control": "no-cache"}
    return StreamingResponse(kept_alive(), headers=headers, media_type="text/event-stream")
