"""Feeding tokens to a model and getting the next token's logits."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

import torch
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ..kernels.layers import Rotary, chunk_bounds
from ..models.call import PackedCall, padding_problem
from ..models.decoder import FusedDecoder
from ..models.describe import is_stock
from ..models.ends import plain_token_pass
from ..models.plan import has_hooks
from ..nn.cache import adopt, holds_every_token, is_plain_dynamic, page_plain_layers
from ..nn.cache_argument import cache_argument_of

# Called with the number of tokens of this feed that are in the cache so far.
OnProgress = Callable[[int], None]
# Called with a position, and the last hidden states [tokens, size] from there on.
OnHidden = Callable[[int, torch.Tensor], None]

_POSITIONS_AHEAD = 64


class Stepper(Protocol):
    def feed(self, ids: torch.Tensor, on_progress: OnProgress | None = None) -> torch.Tensor:
        """Caches ids [batch, tokens]. Returns the last token's logits, [batch, vocabulary]."""


class CachedStepper(Protocol):
    def feed(
        self, ids: torch.Tensor, on_progress: OnProgress | None = None, keep: int = 1
    ) -> torch.Tensor:
        """For one sequence, `keep` asks for the logits of so many last tokens, as rows."""

    def rewind(self, tokens: int) -> None:
        """Forgets the last tokens."""


def use_pages(model: Any, cache: Any) -> None:
    """Gives a new DynamicCache our layers, if the model is optimized."""
    format = getattr(model, "_lowbit_cache_format", None)
    if format is None or not is_plain_dynamic(cache):
        return
    decoder = model.get_decoder()
    if isinstance(decoder, FusedDecoder) and decoder.fusion_plan().uses_pages:
        adopt(cache, decoder.fusion_plan().page_shape)
    elif (
        model.config.get_text_config(decoder=True)._attn_implementation == "sdpa"
        or format == "int8"
    ):
        page_plain_layers(cache, int8=format == "int8")


def keep_whole_past(model: Any, cache: Cache) -> None:
    """For a new cache. Sliding layers then keep all their keys, so that it can be rewound."""
    cache.layers = [
        DynamicLayer() if type(layer) is DynamicSlidingWindowLayer else layer
        for layer in cache.layers
    ]
    use_pages(model, cache)


def growing_cache(model: Any) -> Cache:
    cache = DynamicCache(config=model.config.get_text_config(decoder=True))
    keep_whole_past(model, cache)
    if not holds_every_token(cache):
        raise ValueError(
            f"A {type(model).__name__} has recurrent layers, which cannot take back a wrong guess. "
            "Use another draft model."
        )
    return cache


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


def logits_of(model: Any, hidden: torch.Tensor) -> torch.Tensor:
    """What a fused model's forward makes of its last layer's output, [tokens, size]."""
    logits: torch.Tensor = model.lm_head(model.model.norm(hidden))
    field = model.model._lowbit_family.logit_soft_cap
    soft_cap = getattr(model.config, field) if field else None
    return logits if soft_cap is None else torch.tanh(logits / soft_cap) * soft_cap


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
        self._model, self._cache = model, cache
        self._plan = self._decoder.fusion_plan()
        assert self._plan.whole_stack is not None
        self._stack = self._plan.whole_stack
        self._token_pass = plain_token_pass(model, self._stack)
        self._mask, self._positions = mask, positions
        self._tables: list[Rotary] = []
        self._first_slot = 0  # of the cache, at which `_positions` and their tables start
        self._ahead = _POSITIONS_AHEAD if rope_boundary(model.config)[0] == float("inf") else 0
        self._decoder._lowbit_last_reasons.value = None

    @staticmethod
    def applies(
        model: Any, cache: Any, shape: tuple[int, ...] = (1, 1), mask: torch.Tensor | None = None
    ) -> bool:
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
        store.require_batch(shape[0])
        return padding_problem(cache.layers[0], mask, *shape) is None

    def _place_in_tables(self, past: int, tokens: int) -> int:
        """Where the tokens after `past` slots start in the tables, which it renews if need be.

        After the first feed, tables are taken many positions ahead: it saves Python.
        """
        assert self._positions is not None
        start = past - self._first_slot
        if not self._tables:
            self._tables, self._first_slot = self._decoder.rotary_tables(self._positions), past
        elif start < 0 or start + tokens > self._positions.shape[1]:
            last = self._positions[:, -1:] - (self._positions.shape[1] - start)
            self._positions = last + torch.arange(1, tokens + self._ahead + 1)
            self._tables, self._first_slot = self._decoder.rotary_tables(self._positions), past
        return past - self._first_slot

    def rewind(self, tokens: int) -> None:
        self._cache.crop(-tokens)

    def feed(
        self, ids: torch.Tensor, on_progress: OnProgress | None = None, keep: int = 1
    ) -> torch.Tensor:
        layers, tokens = self._cache.layers, ids.shape[1]
        mask, self._mask = self._mask, None
        if self._positions is None:
            self._positions = PackedCall(layers[0], mask, tokens).positions()
        past = layers[0].slots
        # Tables are taken once for the whole feed, as transformers does.
        first = self._place_in_tables(past, tokens)
        store = layers[0].store
        if self._token_pass and ids.shape == (1, 1) and mask is None and store.real is None:
            logits = self._token_pass.run(int(ids), store.rows[0], past, self._tables, first)
            for layer in layers:
                layer.slots = past + 1
            if on_progress is not None:
                on_progress(1)
            return logits
        for start, end in chunk_bounds(tokens, self._stack.chunk_tokens):
            call = PackedCall(
                layers[0], None if mask is None else mask[:, : past + end], end - start
            )
            part = slice(first + start, first + end)
            hidden = call.run(
                self._stack,
                layers,
                self._decoder.embed_tokens(ids[:, start:end]),
                [(cos[:, part], sin[:, part]) for cos, sin in self._tables],
                finished=keep if end == tokens else 0,
            )
            if on_progress is not None:
                on_progress(end)
        return logits_of(self._model, hidden[:, -1] if keep == 1 else hidden[0, -keep:])


class ForwardStepper:
    """Calls the model's forward, for one unpadded sequence."""

    def __init__(
        self, model: Any, cache: Cache, has_past: bool, on_hidden: OnHidden | None = None
    ) -> None:
        self._model, self._cache, self._on_hidden = model, cache, on_hidden
        self._options = {cache_argument_of(type(model).forward): cache, "use_cache": True}
        if on_hidden is not None:
            self._options["output_hidden_states"] = True
        self._is_recurrent, self._has_past = not holds_every_token(cache), has_past
        self._boundary = rope_boundary(model.config)[0]
        self._trims_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

    def rewind(self, tokens: int) -> None:
        self._cache.crop(-tokens)

    def feed(
        self, ids: torch.Tensor, on_progress: OnProgress | None = None, keep: int = 1
    ) -> torch.Tensor:
        tokens = ids.shape[1]
        options = self._options | ({"logits_to_keep": keep} if self._trims_logits else {})
        if self._is_recurrent and self._has_past:
            # Some recurrent layers continue from their state only when given a single token.
            bounds = [(start, start + 1) for start in range(tokens)]
        elif self._is_recurrent or self._boundary != float("inf"):
            bounds = [(0, tokens)]
        else:
            bounds = chunk_bounds(tokens)
        self._has_past = True
        for start, end in bounds:
            output = self._model(input_ids=ids[:, start:end].to(self._model.device), **options)
            if self._on_hidden is not None:
                first = self._cache.get_seq_length() - (end - start)
                self._on_hidden(first, output.hidden_states[-1][0])
            if on_progress is not None:
                on_progress(end)
        return output.logits[0, -keep:].float().cpu()  # type: ignore[no-any-return]


def cached_stepper(
    model: Any, cache: Cache, has_past: bool = False, on_hidden: OnHidden | None = None
) -> CachedStepper:
    """The quickest one for one unpadded sequence."""
    if on_hidden is None and FusedStepper.applies(model, cache):
        return FusedStepper(model, cache)
    return ForwardStepper(model, cache, has_past, on_hidden)


class UncachedStepper:
    """For `use_cache=False`: runs the whole text again at every step."""

    def __init__(self, model: Any) -> None:
        self._model, self._fed = model, list[torch.Tensor]()

    def feed(self, ids: torch.Tensor, on_progress: OnProgress | None = None) -> torch.Tensor:
        self._fed.append(ids)
        text = torch.cat(self._fed, dim=1).to(self._model.device)
        logits = self._model(input_ids=text, use_cache=False).logits
        if on_progress is not None:
            on_progress(ids.shape[1])
        return logits[:, -1].float().cpu()  # type: ignore[no-any-return]
