"""Runs new tokens of several texts through fused layers in one pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..chat.prefix_cache import ChatCache
from ..generation.steppers import logits_of
from ..kernels.layers import Span


class Piece(NamedTuple):
    cache: ChatCache
    tokens: list[int]
    keep: int  # how many last tokens need logits


class SharedPass:
    def __init__(self, model: Any) -> None:
        # Taken once: asking for the plan inspects every module, which slows a small model's step.
        self._model, self._plan = model, model.model.fusion_plan()

    def feed(self, pieces: Sequence[Piece]) -> Sequence[torch.Tensor]:
        """Each piece's logits, [keep, vocabulary]. If it fails, every cache is as it was."""
        decoder = self._model.model
        spans, ids, positions, rows = list[Span](), list[int](), list[int](), list[int]()
        for cache, tokens, keep in pieces:
            past, store = len(cache.token_ids), cache.layers[0].store
            store.require_batch(1)
            spans.append(Span(store.rows[0], past, len(tokens)))
            ids += tokens
            positions += range(past, past + len(tokens))
            rows += range(len(ids) - keep, len(ids))
        hidden = decoder.embed_tokens(torch.tensor(ids))
        tables = decoder.rotary_tables(torch.tensor([positions]))
        rotary = [(cos[0].contiguous(), sin[0].contiguous()) for cos, sin in tables]
        self._plan.whole_stack.run(hidden, spans, rotary, finished=len(rows))
        logits = logits_of(self._model, hidden if len(rows) == len(ids) else hidden[rows])
        for cache, tokens, _ in pieces:
            cache.token_ids += tokens
            for layer in cache.layers:
                layer.slots = len(cache.token_ids)
        return logits.split([piece.keep for piece in pieces])
