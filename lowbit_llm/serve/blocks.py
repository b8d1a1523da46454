"""A reply as a row of blocks, which is how the Responses and Messages APIs show it."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Literal

from .exchange import Exchange, Step
from .fields import Json

Stage = Literal["open", "grow", "close"]


@dataclass
class Block:
    index: int
    kind: str  # "reasoning_content", "content" or "tool_calls"
    call: Json = field(default_factory=dict)
    pieces: list[str] = field(default_factory=list)  # of its text, or of the call's arguments
    steps: list[list[Step]] = field(default_factory=list)  # the logprobs of each piece
    is_last: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


async def block_changes(exchange: Exchange) -> AsyncIterator[tuple[Stage, Block]]:
    """Of an exchange's only reply. One that has nothing has an empty block of text."""
    block, steps = None, list[Step]()
    async for update in exchange.updates():
        steps += [] if update.is_reasoning else update.steps
        for kind, value in (item for delta in update.deltas for item in delta.items()):
            call = value[0] if kind == "tool_calls" else {}
            if block is None or block.kind != kind or call:
                if block is not None:
                    yield "close", block
                block = Block(block.index + 1 if block else 0, kind, call)
                yield "open", block
            block.pieces.append(call["function"]["arguments"] if call else value)
            block.steps.append(steps)
            steps = []
            yield "grow", block
    if block is None:
        block = Block(0, "content")
        yield "open", block
    block.is_last = True
    yield "close", block
