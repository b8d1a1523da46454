"""Drafts by a checkpoint's multi-token-prediction layer, for many texts in one pass.

The layer is a decoder with a cache of its own. Its input at a token is that token's embedding,
joined with the model's hidden state at the token before.
"""

from collections.abc import Callable, Hashable, Sequence

import torch
from transformers.cache_utils import Cache

from ..kernels.structs import PAGE_TOKENS
from ..models.decoder import FusedDecoder
from ..nn.cache_argument import CACHE_ARGUMENT
from ..ops.program import Span
from ..state.program_state import Advance, ProgramState
from .draft_head import draft_head_of
from .drafters import (
    LONGEST_MATCH,
    Drafter,
    DraftRequest,
    chain_drafts,
    common_length,
    embed,
    greedy_tokens,
)
from .mtp import mtp_layer_of
from .mtp_cache import MtpCache, ensure_mtp_cache
from .rope import Positions, RotarySource
from .runner import Piece
from .runtime import LanguageModel

# Hidden states wait for the next draft, which reads them in passing, until there are this many.
_MOST_UNREAD = PAGE_TOKENS


class MtpRunner:
    def __init__(self, model: LanguageModel) -> None:
        self._model, self.layer = model, mtp_layer_of(model)
        block = self.layer.block
        # It follows a model that is wholly on one device. Hidden states pass through the CPU.
        if block.device != model.device and all(
            p.device == model.device for p in model.parameters()
        ):
            block.to(model.device)
        self._device = block.device
        self._plan = block.fusion_plan() if isinstance(block, FusedDecoder) else None
        self._rotary = RotarySource(block)
        self._small_head = draft_head_of(model) if self._device.type == "cpu" else None

    def _run_ops(
        self, caches: Sequence[MtpCache], counts: list[int], rows: torch.Tensor, keep: int
    ) -> torch.Tensor:
        plan, spans, runs = self._plan, [], list[Positions]()
        assert plan is not None and plan.program is not None
        for cache, count in zip(caches, counts, strict=True):
            assert isinstance(state := cache.state, ProgramState)
            spans.append(Span(Advance(state, count), 0, count, keep))
            runs.append(range(state.length, state.length + count))
        rotary = self._rotary.tables_for(runs, max(s.advance.past + s.end for s in spans))
        side = plan.empty_rows(len(rows), plan.side_width)
        plan.program.run(spans, *rotary, hidden=rows, side=side)
        for span in spans:
            span.advance.commit()
        kept = rows[: keep * len(spans)]
        final = self.layer.block.get_submodule(plan.family.final)
        return final(kept) if keep and self.layer.mixer is None else kept

    def _run_forward(self, cache: MtpCache, rows: torch.Tensor) -> torch.Tensor:
        options = {"use_cache": True, CACHE_ARGUMENT: cache.cache}
        return self.layer.block(inputs_embeds=rows[None], **options).last_hidden_state[0, -1:]  # type: ignore[no-any-return]

    def step(
        self, texts: dict[MtpCache, list[int]], hidden: torch.Tensor, predicts: bool = True
    ) -> torch.Tensor:
        """Caches the texts' next tokens. If it `predicts`, gives a hidden state for each text."""
        tokens, counts = sum(texts.values(), []), list(map(len, texts.values()))
        rows = self.layer.join(embed(self._model, tokens), hidden).to(self._device)
        if self._plan and self._plan.program:
            hidden = self._run_ops(list(texts), counts, rows, keep=int(predicts))
        else:
            hidden = torch.cat(list(map(self._run_forward, texts, rows.split(counts))))
        for cache, text in texts.items():
            cache.state.tokens += text
        if self._small_head:
            self._small_head.take_in(tokens)
        return hidden.cpu()

    def guess(self, hidden: torch.Tensor) -> list[int]:
        mixed = hidden if self.layer.mixer is None else self.layer.mixer(hidden.to(self._device))
        if self._small_head:
            return self._small_head.guess(mixed)
        head = self._model.get_output_embeddings()
        return greedy_tokens(head(mixed.to(next(head.parameters()).device)))


def mtp_cache_size(model: LanguageModel) -> Callable[[int], int]:
    """The bytes for a text of some length, without its unread hidden states."""
    runner = MtpRunner(model)
    sample = MtpCache(runner.layer)
    # transformers' layers show their size only when they hold something.
    runner.step({sample: [0]}, torch.zeros(1, runner.layer.hidden_width), predicts=False)
    return sample.state.nbytes


class MtpDrafter(Drafter):
    def __init__(self, model: LanguageModel, cache: Cache) -> None:
        self._runner, self._has_started = MtpRunner(model), False
        self.cache = ensure_mtp_cache(cache, self._runner.layer)

    @property
    def batch_key(self) -> Hashable:
        return id(self._runner.layer)

    def evidence(self, tokens: list[int]) -> int:
        return LONGEST_MATCH

    def before_step(self, tokens: list[int], piece: Piece) -> int:
        cache, cached = self.cache, len(piece.state.tokens)
        if not self._has_started:
            cache.cut(common_length(cache.state.tokens, tokens[cache.first :]))
            self._has_started = True
        cache.follow(cached)
        if len(cache.unread) >= _MOST_UNREAD:
            self._runner.step({cache: tokens[cache.end : cached + 1]}, cache.unread, predicts=False)
            cache.unread = cache.unread[:0]
        return len(piece.tokens)

    def observe(self, hidden: torch.Tensor) -> None:
        self.cache.unread = torch.cat((self.cache.unread, hidden))

    def _step(
        self, texts: dict[MtpCache, list[int]], hidden: torch.Tensor
    ) -> tuple[list[int], torch.Tensor]:
        hidden = self._runner.step(texts, hidden)
        for state in (cache.state for cache in texts):
            if isinstance(state, ProgramState) and not state.snapshots:
                state.take_snapshot(state.length)
        return self._runner.guess(hidden), hidden

    def draft_together(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        texts, lengths = dict[MtpCache, list[int]](), dict[MtpCache, int]()
        for drafter, tokens, length in requests:
            (cache := drafter.cache).follow(len(tokens) - 1)
            if len(cache.unread):
                texts[cache], lengths[cache] = tokens[cache.end :], length
        if not texts:
            return [[] for _ in requests]
        kept = {cache: len(cache.state.tokens) for cache in texts}
        try:
            hidden = torch.cat([cache.unread for cache in texts])
            drafts = chain_drafts(self._step, texts, hidden, lengths)
            for cache in texts:
                kept[cache] += len(cache.unread)
                cache.unread = cache.unread[:0]
        finally:
            # Entries made from the layer's own hidden states are made again from the model's.
            for cache, length in kept.items():
                cache.rewind(length)
        return [drafts.get(request.drafter.cache, []) for request in requests]
