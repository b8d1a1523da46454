"""Tokens for one prompt, with the cache's record of its tokens kept true at every moment."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..generation.loop import Step, decode
from ..generation.speculation import SpeculativeStepper, Speculator
from ..generation.steppers import (
    CachedStepper,
    FusedStepper,
    OnHidden,
    OnProgress,
    Stepper,
    UncachedStepper,
    cached_stepper,
    rope_boundary,
)
from ..kernels.layers import CHUNK_TOKENS
from ..nn.cache import holds_every_token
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


class RecordingStepper:
    def __init__(self, model: Any, cache: ChatCache, on_hidden: OnHidden | None = None) -> None:
        self._model, self._cache, self._on_hidden = model, cache, on_hidden
        self._boundary, self._keeps_changing = rope_boundary(model.config)
        self._inner = self._start()

    def _start(self) -> CachedStepper:
        has_past = bool(self._cache.token_ids)
        return cached_stepper(self._model, self._cache, has_past, self._on_hidden)

    def rewind(self, tokens: int) -> None:
        self._inner.rewind(tokens)

    def feed(
        self, ids: torch.Tensor, on_progress: OnProgress | None = None, keep: int = 1
    ) -> torch.Tensor:
        cache = self._cache
        if len(cache.token_ids) + ids.shape[1] > self._boundary and not cache.past_rope_boundary:
            if cache.token_ids and not self._keeps_changing:
                # LongRoPE switches tables here, so every key is computed again.
                ids = torch.cat((torch.tensor([cache.token_ids]), ids), dim=1)
                cache.reset()
                self._inner = self._start()
            cache.past_rope_boundary = True
        past, new = len(cache.token_ids), ids[0].tolist()

        def record(done: int) -> None:
            cache.token_ids += new[len(cache.token_ids) - past : done]
            if on_progress is not None:
                on_progress(done)

        cache.is_mid_step = True
        logits = self._inner.feed(ids, record, keep)
        if holds_every_token(cache) and not cache.get_seq_length():
            cache.token_ids = []
            raise ValueError(
                f"This {type(self._model).__name__} did not fill the cache that it was given. Call "
                "model.eval() if it is training, or else pass use_cache=False."
            )
        cache.is_mid_step = False
        return logits


def start_speculator(model: Any, cache: ChatCache, decoding: Decoding) -> Speculator | None:
    if decoding.config.use_cache and decoding.is_token_by_token and holds_every_token(cache):
        is_fused = FusedStepper.applies(model, cache)
        return decoding.speculation.start(model, decoding.config.max_length, is_fused)
    if decoding.speculation.is_explicit:
        raise ValueError(
            "Speculation needs use_cache, no beams, and a model without recurrent layers. Remove "
            "lookahead, assistant_model and use_mtp."
        )
    return None


@torch.no_grad()
def stream_steps(
    model: Any,
    prompt: list[int],
    cache: ChatCache,
    decoding: Decoding,
    speculator: Speculator | None,
    on_progress: Callable[[PrefillProgress], None] | None = None,
) -> Iterator[Step]:
    """`cache` holds a prefix of `prompt`."""
    cached = len(cache.token_ids) if decoding.config.use_cache else 0
    ids = torch.tensor([prompt])

    def report(processed: int) -> None:
        if on_progress is not None:
            on_progress(PrefillProgress(len(prompt), cached, processed))

    report(0)
    recording = RecordingStepper(model, cache, speculator.on_hidden if speculator else None)
    stepper: Stepper = recording if decoding.config.use_cache else UncachedStepper(model)
    logits = stepper.feed(ids[:, cached:], report)
    if speculator is not None:
        stepper = SpeculativeStepper(recording, speculator, prompt)
    yield from decode(stepper, logits, decoding.chooser(ids))
