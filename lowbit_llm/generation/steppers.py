"""Feeding tokens to a model and getting the next token's logits."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

import torch
from transformers.cache_utils import Cache

from ..kernels.layers import Rotary, chunk_bounds
from ..models.call import PackedCall, padding_problem
from ..models.decoder import FusedDecoder
from ..models.describe import is_stock
from ..models.plan import has_hooks
from ..nn.cache import adopt, holds_every_token
from ..nn.cache_argument import cache_argument_of

# Called with the number of tokens of this feed that are in the cache so far.
OnProgress = Callable[[int], None]

_POSITIONS_AHEAD = 64


class Stepper(Protocol):
    def feed(self, ids: torch.Tensor, on_progress: OnProgress | None = None) -> torch.Tensor:
        """Caches ids [batch, tokens]. Returns the last token's logits, [batch, vocabulary]."""


def rope_boundary(config: Any) -> tuple[float, bool]:
    """The length past which RoPE depends on a call's last position, and if it keeps changing."""
    config = config.get_text_config(decoder=True)
    parameters = getattr(config, "rope_parameters", None) or {}
    for kind in [parameters, *(value for value in parameters.values() if isinstance(value, dict))]:
        if "dynamic" in kind.get("rope_type", ""):
            return config.max_position_embeddings, True
        if kind.get("rope_type") == "longrope" and kind["short_factor"] != kind["long_factor"]:
            return kind["original_max_position_embeddings"], False
    return float("inf"), False


class FusedStepper:
    """Goes straight to the fused layers, past the Python of transformers' forwards."""

    def __init__(
        self,
        model: Any,
        cache: Cache,
        mask: torch.Tensor | None = None,
        positions: torch.Tensor | None = None,
    ) -> None:
        """`mask` and `positions` belong to the first feed. Call `applies` first."""
        self._decoder: FusedDecoder = model.model
        self._head, self._cache = model.lm_head, cache
        self._plan = self._decoder.fusion_plan()
        self._mask, self._positions = mask, positions
        self._last_positions: torch.Tensor | None = None
        self._rotary_ahead: list[list[Rotary]] = []
        self._boundary = rope_boundary(model.config)[0]
        soft_cap_field = self._decoder._lowbit_family.logit_soft_cap
        self._soft_cap = getattr(model.config, soft_cap_field) if soft_cap_field else None
        self._decoder._lowbit_last_reasons.value = None

    @staticmethod
    def applies(model: Any, cache: Any, ids: torch.Tensor, mask: torch.Tensor | None) -> bool:
        """Whether nothing would notice that the model's and the decoder's forwards are skipped."""
        decoder, head = getattr(model, "model", None), getattr(model, "lm_head", None)
        if not isinstance(decoder, FusedDecoder) or head is None or not isinstance(cache, Cache):
            return False
        author = next(cls for cls in type(model).__mro__ if "forward" in vars(cls))
        stock = author.__module__.startswith("transformers.") and is_stock(decoder)
        wrapped = {"forward", "prepare_inputs_for_generation"} & {*vars(model), *vars(decoder)}
        watched = has_hooks([model, decoder, decoder.rotary_emb, decoder.embed_tokens, head])
        if not stock or wrapped or watched or decoder.settings_problem({}):
            return False
        plan = decoder.fusion_plan()
        with torch.no_grad():
            if plan.whole_stack is None or any(plan.reasons_now()) or plan.layers_have_hooks():
                return False
        store = adopt(cache, plan.page_shape)
        if store is None:
            return False
        store.require_batch(len(ids))
        return padding_problem(cache.layers[0], mask, *ids.shape) is None

    def _rotary(self, positions: torch.Tensor | None, tokens: int) -> list[Rotary]:
        """For one token at a time, tables are taken many positions ahead: it saves Python."""
        if positions is None and tokens == 1 and self._rotary_ahead:
            return self._rotary_ahead.pop()
        if self._rotary_ahead:
            assert self._last_positions is not None
            self._last_positions = self._last_positions - len(self._rotary_ahead)
            self._rotary_ahead = []
        count = tokens
        if positions is None:
            assert self._last_positions is not None
            if tokens == 1 and self._boundary == float("inf"):
                count = _POSITIONS_AHEAD
            positions = self._last_positions + torch.arange(1, count + 1)
        self._last_positions = positions[:, -1:]
        tables = self._decoder.rotary_tables(positions)
        if count == tokens:
            return tables
        self._rotary_ahead = [
            [(cos[:, i : i + 1], sin[:, i : i + 1]) for cos, sin in tables]
            for i in reversed(range(count))
        ]
        return self._rotary_ahead.pop()

    def feed(self, ids: torch.Tensor, on_progress: OnProgress | None = None) -> torch.Tensor:
        layers, tokens = self._cache.layers, ids.shape[1]
        mask, positions, self._mask, self._positions = self._mask, self._positions, None, None
        if positions is None and self._last_positions is None:
            positions = PackedCall(layers[0], mask, tokens).positions()
        past = layers[0].slots
        # Taken once for the whole feed, as transformers does.
        rotary = self._rotary(positions, tokens)
        assert self._plan.whole_stack is not None
        for start, end in chunk_bounds(tokens, self._plan.whole_stack.chunk_tokens):
            call = PackedCall(
                layers[0], None if mask is None else mask[:, : past + end], end - start
            )
            whole = end - start == tokens
            hidden = call.run(
                self._plan.whole_stack,
                layers,
                self._decoder.embed_tokens(ids if whole else ids[:, start:end]),
                rotary if whole else [(c[:, start:end], s[:, start:end]) for c, s in rotary],
                finished=int(end == tokens),
            )
            if on_progress is not None:
                on_progress(end)
        logits = self._head(self._decoder.norm(hidden[:, -1]))
        if self._soft_cap is not None:
            logits = torch.tanh(logits / self._soft_cap) * self._soft_cap
        return logits  # type: ignore[no-any-return]


class ForwardStepper:
    """Calls the model's forward, for one unpadded sequence."""

    def __init__(self, model: Any, cache: Cache, has_past: bool) -> None:
        self._model = model
        self._options = {cache_argument_of(type(model).forward): cache, "use_cache": True}
        self._is_recurrent, self._has_past = not holds_every_token(cache), has_past
        self._boundary = rope_boundary(model.config)[0]
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            self._options["logits_to_keep"] = 1

    def feed(self, ids: torch.Tensor, on_progress: OnProgress | None = None) -> torch.Tensor:
        tokens = ids.shape[1]
        if self._is_recurrent and self._has_past:
            # Some recurrent layers continue from their state only when given a single token.
            bounds = [(start, start + 1) for start in range(tokens)]
        elif self._is_recurrent or self._boundary != float("inf"):
            bounds = [(0, tokens)]
        else:
            bounds = chunk_bounds(tokens)
        self._has_past = True
        for start, end in bounds:
            logits = self._model(input_ids=ids[:, start:end], **self._options).logits
            if on_progress is not None:
                on_progress(end)
        return logits[:, -1].float()  # type: ignore[no-any-return]


class UncachedStepper:
    """For `use_cache=False`: runs the whole text again at every step."""

    def __init__(self, model: Any) -> None:
        self._model, self._fed = model, list[torch.Tensor]()

    def feed(self, ids: torch.Tensor, on_progress: OnProgress | None = None) -> torch.Tensor:
        self._fed.append(ids)
        logits = self._model(input_ids=torch.cat(self._fed, dim=1), use_cache=False).logits
        if on_progress is not None:
            on_progress(ids.shape[1])
        return logits[:, -1].float()  # type: ignore[no-any-return]
