"""Tokens for one prompt, with the cache's record of its tokens kept true at every moment."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..generation.loop import Step, decode
from ..generation.steppers import (
    ForwardStepper,
    FusedStepper,
    OnProgress,
    Stepper,
    UncachedStepper,
    rope_boundary,
)
from ..kernels.layers import CHUNK_TOKENS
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


class _RecordingStepper:
    def __init__(self, model: Any, cache: ChatCache, first_ids: torch.Tensor) -> None:
        self._model, self._cache = model, cache
        self._boundary, self._keeps_changing = rope_boundary(model.config)
        self._inner = self._start(first_ids)

    def _start(self, ids: torch.Tensor) -> Stepper:
        if FusedStepper.applies(self._model, self._cache, ids, None):
            return FusedStepper(self._model, self._cache)
        return ForwardStepper(self._model, self._cache, has_past=bool(self._cache.token_ids))

    def feed(self, ids: torch.Tensor, on_progress: OnProgress | None = None) -> torch.Tensor:
        cache = self._cache
        if len(cache.token_ids) + ids.shape[1] > self._boundary and not cache.past_rope_boundary:
            if cache.token_ids and not self._keeps_changing:
                # LongRoPE switches tables here, so every key is computed again.
                ids = torch.cat((torch.tensor([cache.token_ids]), ids), dim=1)
                cache.reset()
                self._inner = self._start(ids)
            cache.past_rope_boundary = True
        past, new = len(cache.token_ids), ids[0].tolist()

        def record(done: int) -> None:
            cache.token_ids += new[len(cache.token_ids) - past : done]
            if on_progress is not None:
                on_progress(done)

        cache.is_mid_step = True
        logits = self._inner.feed(ids, record)
        cache.is_mid_step = False
        return logits


@torch.no_grad()
def stream_steps(
    model: Any,
    prompt: list[int],
    cache: ChatCache,
    decoding: Decoding,
    on_progress: Callable[[PrefillProgress], None] | None = None,
) -> Iterator[Step]:
    """`cache` holds a prefix of `prompt`."""
    cached = len(cache.token_ids) if decoding.config.use_cache else 0
    ids = torch.tensor([prompt])

    def report(processed: int) -> None:
        if on_progress is not None:
            on_progress(PrefillProgress(len(prompt), cached, processed))

    report(0)
    stepper: Stepper = UncachedStepper(model)
    if decoding.config.use_cache:
        stepper = _RecordingStepper(model, cache, ids[:, cached:])
    logits = stepper.feed(ids[:, cached:], report)
    yield from decode(stepper, ids, logits, decoding.processors, decoding.criteria, decoding.config)
