"""Drafts by a checkpoint's multi-token-prediction layer, for many texts in one pass.

The layer is a decoder with a cache of its own. Its input at a token is that token's embedding,
joined with the model's hidden state at the token before.
"""

from collections.abc import Callable, Hashable, Sequence

import torch
from transformers.cache_utils import Cache

from ..kernels.library import empty_floats
from ..kernels.structs import PAGE_TOKENS
from ..nn.cache_argument import CACHE_ARGUMENT
from ..nn.stock_state import state_of
from ..ops.native import Span
from ..state.program_state import Advance, ProgramState
from .caches import growing_cache
from .drafters import LONGEST_MATCH, Drafter, DraftRequest, common_length, embed, greedy_tokens
from .mtp import MtpLayer, mtp_layer_of
from .rope import RotarySource
from .runner import Piece
from .runtime import LanguageModel

# The attribute of the model's cache. So both are copied, kept and freed together.
_MTP_CACHE = "_lowbit_mtp_cache"
# Hidden states wait for the next draft, which reads them in passing, until there are this many.
_MOST_UNREAD = PAGE_TOKENS


class MtpCache:
    """What the layer has read of a text. It steers drafts only, so it may be incomplete."""

    def __init__(self, layer: MtpLayer) -> None:
        self.cache = growing_cache(layer.block)
        self.state = state_of(self.cache)
        self.first = 1  # the place in the text of `state.tokens[0]`
        # The model's hidden states at the token before `end` and after it.
        self.unread = torch.empty(0, layer.hidden_width)

    @property
    def end(self) -> int:
        return self.first + len(self.state.tokens)

    def cut(self, length: int) -> None:
        if length < len(self.state.tokens):
            self.state.rewind(length)
            self.unread = self.unread[:0].clone()

    def follow(self, cached: int) -> None:
        """The model holds so many tokens. Afterwards `unread` ends with the last of them."""
        self.cut(max(0, cached + 1 - self.first))
        needed = cached + 1 - self.end
        if needed == len(self.unread) + 1:
            # A prompt parts from a cached text here, whose hidden states are gone.
            self.unread = torch.cat((self.unread, torch.zeros(1, self.unread.shape[1])))
        elif 0 <= needed <= len(self.unread):
            self.unread = self.unread[:needed]
        else:
            # The model has read a prefix without the layer, for which the text begins here.
            self.cut(0)
            self.first, self.unread = cached + 1, self.unread[:0]


def mtp_cache_of(cache: Cache) -> MtpCache | None:
    return vars(cache).get(_MTP_CACHE)


def drop_mtp_cache(cache: Cache) -> None:
    vars(cache).pop(_MTP_CACHE, None)


class MtpRunner:
    def __init__(self, model: LanguageModel) -> None:
        self._model, self.layer = model, mtp_layer_of(model)
        plan = getattr(self.layer.block, "fusion_plan", None)
        self._program = plan and plan().program
        self._rotary = RotarySource(self.layer.block)

    def _run_ops(
        self, caches: Sequence[MtpCache], counts: list[int], rows: torch.Tensor, keep: int
    ) -> torch.Tensor:
        spans, runs = [], []
        for cache, count in zip(caches, counts, strict=True):
            assert isinstance(state := cache.state, ProgramState)
            spans.append(Span(Advance(state, count), 0, count, keep))
            runs.append(range(state.length, state.length + count))
        rotary = self._rotary.tables_for(runs, max(run.stop for run in runs))
        plan = self.layer.block.fusion_plan()
        self._program.run(
            spans, *rotary, hidden=rows, side=empty_floats(len(rows), plan.side_width)
        )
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
        rows = self.layer.join(embed(self._model, tokens), hidden)
        if self._program:
            hidden = self._run_ops(list(texts), counts, rows, keep=int(predicts))
        else:
            hidden = torch.cat(list(map(self._run_forward, texts, rows.split(counts))))
        for cache, text in texts.items():
            cache.state.tokens += text
        return hidden

    def guess(self, hidden: torch.Tensor) -> list[int]:
        mixed = hidden if self.layer.mixer is None else self.layer.mixer(hidden)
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
        self.cache = vars(cache)[_MTP_CACHE] = mtp_cache_of(cache) or MtpCache(self._runner.layer)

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

    def draft_together(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        texts, wanted = dict[MtpCache, list[int]](), dict[MtpCache, int]()
        for drafter, tokens, length in requests:
            (cache := drafter.cache).follow(len(tokens) - 1)
            if len(cache.unread):
                texts[cache], wanted[cache] = tokens[cache.end :], length
        if not texts:
            return [[] for _ in requests]
        lengths = {cache: len(cache.state.tokens) for cache in texts}
        try:
            drafts = self._chain(texts, wanted)
            for cache in texts:
                lengths[cache] += len(cache.unread)
                cache.unread = cache.unread[:0]
        finally:
            # Entries made from the layer's own hidden states are made again from the model's.
            for cache, length in lengths.items():
                cache.state.rewind(length)
        return [drafts.get(request.drafter.cache, []) for request in requests]

    def _chain(
        self, texts: dict[MtpCache, list[int]], wanted: dict[MtpCache, int]
    ) -> dict[MtpCache, list[int]]:
        """One pass for each drafted token, over all texts that want another."""
        drafts: dict[MtpCache, list[int]] = {cache: [] for cache in texts}
        hidden = torch.cat([cache.unread for cache in texts])
        while texts:
            hidden = self._runner.step(texts, hidden)
            for cache, token in zip(texts, self._runner.guess(hidden), strict=True):
                drafts[cache].append(token)
            rows = {c: row for row, c in enumerate(texts) if len(drafts[c]) < wanted[c]}
            texts, hidden = {cache: drafts[cache][-1:] for cache in rows}, hidden[[*rows.values()]]
        return drafts
