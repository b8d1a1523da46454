"""The forwards that route a decoder and its layers to native code, call by call."""

import os
import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers.cache_utils import Cache, DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast
from transformers.utils import logging

from ..kernels.memory import return_freed_memory
from ..nn.batch_state import BatchState
from ..nn.cache import adopt
from ..nn.cache_argument import CACHE_ARGUMENT
from ..nn.extend import Transient
from ..nn.recurrent_layer import RecurrentLayer
from ..state.program_state import Advance
from .family import Family
from .packed_call import PackedCall, Rotary
from .padding import as_padding_mask, padding_problem
from .plan import DecoderPlan

logger = logging.get_logger("transformers.lowbit_llm")

# Dynamic and LongRoPE modules rewrite their frequencies in each call.
_rotary_lock = threading.Lock()


def _renew_rotary_lock() -> None:
    """The thread that held it when the process forked does not exist in the child."""
    global _rotary_lock
    _rotary_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_rotary_lock)

_EXACT_ATTENTION = (None, "sdpa", "eager")
_CHECKPOINTING = "gradient checkpointing is on"


@dataclass
class _LayerRoute:
    """What a decoder tells its layers when transformers' own loop calls them one by one."""

    plan: DecoderPlan
    call: PackedCall
    advances: list[Advance]
    cache: Cache | None
    reasons: list[str | None]
    rotary_count: int

    def own_forward(self, index: int) -> AbstractContextManager[None]:
        if self.cache is not None and isinstance(layer := self.cache.layers[index], RecurrentLayer):
            return layer.as_stock_layer(self.cache, self.advances)
        return nullcontext()


class FusedLayer(nn.Module):
    def forward(
        self, hidden_states: torch.Tensor, *args: Any, lowbit_route: Any = None, **kwargs: Any
    ) -> Any:
        route: _LayerRoute | None = lowbit_route
        if route is None:
            return super().forward(hidden_states, *args, **kwargs)
        index = route.plan.layers.index(self)
        # Gradients can begin in an earlier layer, such as one with an adapter.
        if route.reasons[index] or (hidden_states.requires_grad and torch.is_grad_enabled()):
            with route.own_forward(index):
                return super().forward(hidden_states, *args, **kwargs)
        rotary = [kwargs["position_embeddings"]] * route.rotary_count
        hidden = hidden_states.detach().clone()
        return route.call.run(route.plan.layer_programs[index], route.advances, hidden, rotary)


def _rotary_positions(rotary: nn.Module, position_ids: torch.Tensor) -> torch.Tensor:
    """M-RoPE takes three axes, which are equal for text. A fourth before them counts the tokens."""
    if position_ids.dim() == 3:
        return position_ids[1:] if len(position_ids) == 4 else position_ids
    return position_ids.expand(3, -1, -1) if hasattr(rotary, "mrope_section") else position_ids


def _packs_sequences(position_ids: torch.Tensor) -> bool:
    if position_ids.dim() == 3:
        return len(position_ids) == 4 and _packs_sequences(position_ids[0])
    return bool((position_ids.diff() != 1).any())


@dataclass
class Fusion:
    """What a fused decoder keeps beside its modules."""

    family: Family
    int8_cache: bool
    plan: Transient = field(default_factory=Transient)
    last_reasons: Transient = field(default_factory=Transient)  # by layer; None where it was fused
    known_reasons: frozenset[str | None] = frozenset()  # those that the load has warned of


class FusedDecoder(nn.Module):
    """For a model such as LlamaModel: embedding, layers, rotary embedding and final norm."""

    config: Any
    embed_tokens: nn.Module
    layers: nn.ModuleList
    rotary_emb: nn.Module
    norm: nn.Module
    gradient_checkpointing: bool

    _lowbit_fusion: Fusion

    def fusion_plan(self) -> DecoderPlan:
        fusion = self._lowbit_fusion
        plan = fusion.plan.value
        if plan is None or not plan.fits(self.layers, self.config):
            plan = DecoderPlan(self.layers, self.config, fusion.family, fusion.int8_cache)
            fusion.plan.value = plan
        return plan  # type: ignore[no-any-return]

    def rotary_tables(self, position_ids: torch.Tensor) -> list[Rotary]:
        """The model's own cos and sin, so that every kind of scaling stays its business."""
        like = torch.empty(0, dtype=torch.float32)
        positions = _rotary_positions(self.rotary_emb, position_ids)
        with _rotary_lock:
            return [
                self.rotary_emb(like, positions, *([] if kind is None else [kind]))
                for kind in self._lowbit_fusion.family.rotary_kinds(self.config)
            ]

    def settings_problem(self, options: dict[str, Any]) -> str | None:
        """Why the model's mode, or the options of a call, need every layer's own forward."""
        config = self.config
        if options.get("output_attentions", config.output_attentions):
            return "attention weights were asked for"
        if options.get("output_router_logits", getattr(config, "output_router_logits", False)):
            return "router logits were asked for"
        if config._attn_implementation not in _EXACT_ATTENTION:
            return f"attn_implementation is {config._attn_implementation!r}"
        if options.get("is_causal", getattr(config, "is_causal", None)) is False:
            return "attention is not causal"
        if options.get("cu_seq_lens_q") is not None:
            return "the input packs several sequences into one row"
        dropouts = self._lowbit_fusion.family.dropouts
        if self.training and any(getattr(config, name) for name in dropouts):
            return "dropout is active in training mode"
        if self.training and self.gradient_checkpointing:
            return _CHECKPOINTING
        return None

    def _checkpointed(self, **inputs: Any) -> Any:
        """Makes no plan, which would copy the adapters after every step and then not be used."""
        self._lowbit_fusion.last_reasons.value = [_CHECKPOINTING] * len(self.layers)
        # Each pass leaves holes between its checkpoints that add up to more than the weights.
        return_freed_memory()
        output = super().forward(use_cache=False, **inputs)
        return_freed_memory()
        return output

    @torch.compiler.disable
    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: Any = None,
        position_ids: torch.Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: torch.Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        old_name = kwargs.pop("past_key_values", None)
        cache = old_name if cache is None else cache
        hidden = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds.float()
        if hidden.dim() != 3 or 0 in hidden.shape:
            raise ValueError(
                f"The input must be [batch, tokens] with at least one token, "
                f"not {list(hidden.shape[:-1])}."
            )
        batch, tokens, _ = hidden.shape
        use_cache = self.config.use_cache if use_cache is None else use_cache
        use_cache = use_cache and not (self.training and self.gradient_checkpointing)
        if self.training and self.gradient_checkpointing and cache is None:
            inputs = {"attention_mask": attention_mask, "position_ids": position_ids}
            return self._checkpointed(inputs_embeds=hidden, **inputs, **kwargs)
        plan = self.fusion_plan()

        keeps_cache = cache is not None or use_cache
        own_cache = DynamicCache() if cache is None else cache
        state = adopt(own_cache, plan.layout) if plan.uses_own_state else None
        problem, call = self.settings_problem(kwargs), None
        if state is None:
            problem = problem or f"the cache is a {type(own_cache).__name__} of float tensors"
        else:
            cache = own_cache if keeps_cache else None
            state.require_batch(batch)
            call, mask_problem = self._packed_call(state, attention_mask, tokens, plan)
            problem = problem or mask_problem
            if position_ids is None:
                position_ids = None if mask_problem else call.positions()
            elif attention_mask is None and not keeps_cache and _packs_sequences(position_ids):
                problem = problem or "the input packs several sequences into one row"
        if hidden.requires_grad and torch.is_grad_enabled():
            problem = problem or "the input needs gradients"
        reasons = [reason or problem for reason in plan.reasons_now()]
        self._report(reasons, plan)

        inputs = {"attention_mask": attention_mask, "position_ids": position_ids, **kwargs}
        inputs |= {"inputs_embeds": hidden, "use_cache": use_cache, CACHE_ARGUMENT: cache}
        if state is None or call is None:
            return super().forward(**inputs)
        wants_states = kwargs.get("output_hidden_states", self.config.output_hidden_states)
        if plan.program is None or any(reasons) or wants_states or plan.layers_have_hooks():
            rotary_count = len(self._lowbit_fusion.family.rotary_kinds(self.config))
            with state.advancing(tokens, can_log=not any(reasons)) as advances:
                route = _LayerRoute(plan, call, advances, cache, reasons, rotary_count)
                return super().forward(**inputs, lowbit_route=route)

        assert position_ids is not None
        is_private = inputs_embeds is None and not self.embed_tokens._forward_hooks
        hidden = hidden if is_private else hidden.detach().clone()
        with state.advancing(tokens, can_log=True) as advances:
            hidden = call.run(plan.program, advances, hidden, self.rotary_tables(position_ids))
        is_moe = hasattr(self.config, "output_router_logits")
        output = (MoeModelOutputWithPast if is_moe else BaseModelOutputWithPast)(
            self.norm(hidden), cache
        )
        as_dict = kwargs.get("return_dict", self.config.return_dict)
        return output.to_tuple() if as_dict is False else output

    def _packed_call(
        self, state: BatchState, mask: Any, tokens: int, plan: DecoderPlan
    ) -> tuple[PackedCall, str | None]:
        """And why the ops cannot apply the mask, if they cannot. Every slot is then a token."""
        if isinstance(mask, dict):
            window = getattr(self.config, "sliding_window", None)
            mask = as_padding_mask(mask, window, state.slots, tokens)
        problem = padding_problem(state, mask, tokens)
        return PackedCall(state, None if problem else mask, tokens, plan.chunk_tokens), problem

    def _report(self, reasons: list[str | None], plan: DecoderPlan) -> None:
        """What held when the model was loaded has been said then."""
        self._lowbit_fusion.last_reasons.value = reasons
        for reason in (
            set(reasons) - {None, *self._lowbit_fusion.known_reasons} if plan.is_on_cpu else ()
        ):
            logger.warning_once(
                f"A layer runs transformers' own forward, slower than the fused one, because "
                f"{reason}. lowbit_llm.explain(model) shows each layer's path."
            )
