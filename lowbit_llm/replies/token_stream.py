"""Tokens for one prompt, on a cache that holds a prefix of it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from ..generation.images import PromptImages
from ..generation.loop import Step, decode, read_prompts
from ..generation.runner import Runner
from ..generation.runtime import LanguageModel
from ..generation.stream import LOGGED_TOKENS, Stream
from ..kernels.chunks import CHUNK_TOKENS
from ..nn.stock_state import StockState
from .options import Decoding
from .prefix_cache import ChatCache


class PrefillProgress(NamedTuple):
    """Tokens of the prompt. `processed` runs from 0 to `total - cached`."""

    total: int
    cached: int
    processed: int

    @property
    def fraction(self) -> float:
        return self.processed / (self.total - self.cached)

    @property
    def is_long(self) -> bool:
        """Whether there will be any report between 0% and 100%."""
        return self.total - self.cached > CHUNK_TOKENS

    def __str__(self) -> str:
        new = self.total - self.cached
        return (
            f"Reading {self.processed} of {new} tokens ({self.fraction:.0%}), {self.cached} cached"
        )


def _snapshot_lengths(
    prompt: list[int], end_ids: set[int], matched: int, images: PromptImages
) -> set[int]:
    """Where later prompts are likely to part from this one.

    That is after the system prompt, after the last messages and the last image, and where this one
    parted from an earlier. A template may also rewrite the few tokens that open the reply.
    """
    ends = [index + 1 for index, token in enumerate(prompt[:-1]) if token in end_ids]
    near_end = len(prompt) - LOGGED_TOKENS
    after_image = [places[-1] + 1 for places, _ in images.placed[-1:]]
    lengths = {*ends[:1], *ends[-2:], *after_image, matched, max([near_end, *ends[-1:]])}
    return {images.span_around(length).stop for length in lengths}


def start_stream(
    model: LanguageModel, runner: Runner, tokens: list[int], cache: ChatCache, decoding: Decoding
) -> Stream:
    """`cache` holds a prefix of `tokens`."""
    state = cache.state if decoding.config.use_cache else StockState([])
    speculator = None
    if decoding.is_token_by_token and runner.can_take_back(state):
        longest = decoding.config.max_length
        speculator = decoding.speculation.start(model, cache, longest, runner.is_fused)
    elif decoding.speculation.is_explicit:
        raise ValueError(
            "Speculation needs use_cache, no beams, and no recurrent layer that is not fused. "
            "Remove lookahead, assistant_model and use_mtp."
        )
    snapshots = _snapshot_lengths(tokens, decoding.stop_ids, cache.matched_tokens, cache.images)
    return Stream(runner, cache, state, tokens, speculator, snapshots, cache.images)


@torch.no_grad()
def stream_steps(
    stream: Stream,
    decoding: Decoding,
    on_progress: Callable[[PrefillProgress], None] | None = None,
    generator: torch.Generator | None = None,
) -> Iterator[Step]:
    total, cached = len(stream.tokens), len(stream.state.tokens)

    def report() -> None:
        if on_progress is not None:
            on_progress(PrefillProgress(total, cached, total - cached - stream.unread))

    report()
    stream.cross_rope_boundary()
    logits = read_prompts(stream.runner, [stream], report)
    chooser = decoding.chooser(torch.tensor([stream.tokens]), generator)
    yield from decode(stream.runner, [stream], logits, chooser)
