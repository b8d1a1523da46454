"""The forwards that route a decoder and its layers to native code, call by call."""

import os
import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.cache_utils import Cache, DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast
from transformers.utils import logging

from ..kernels.layers import Rotary
from ..kernels.memory import return_freed_memory
from ..nn.cache import PagedLayer, adopt
from ..nn.cache_argument import CACHE_ARGUMENT
from ..nn.extend import Transient
from .call import PackedCall, as_padding_mask, padding_problem
from .describe import rotary_kinds
from .family import Family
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
    cache: Cache
    fused: dict[int, int]  # id of the layer -> its index
    rotary_count: int


class FusedLayer(nn.Module):
    def forward(
        self, hidden_states: torch.Tensor, *args: Any, lowbit_route: Any = None, **kwargs: Any
    ) -> Any:
        index = None if lowbit_route is None else lowbit_route.fused.get(id(self))
        # Gradients can begin in an earlier layer, such as one with an adapter.
        if index is None or (hidden_states.requires_grad and torch.is_grad_enabled()):
            return super().forward(hidden_states, *args, **kwargs)
        return lowbit_route.call.run(
            lowbit_route.plan.stacks[index],
            lowbit_route.cache.layers[index : index + 1],
            hidden_states.detach().clone(),
            [kwargs["position_embeddings"]] * lowbit_route.rotary_count,
        )


class FusedDecoder(nn.Module):
    """For a model such as LlamaModel: embedding, layers, rotary embedding and final norm."""

    config: Any
    embed_tokens: nn.Module
    layers: nn.ModuleList
    rotary_emb: nn.Module
    norm: nn.Module
    gradient_checkpointing: bool

    _lowbit_family: Family
    _lowbit_int8_cache: bool
    _lowbit_plan: Transient
    _lowbit_last_reasons: Transient

    def fusion_plan(self) -> DecoderPlan:
        plan = self._lowbit_plan.value
        if plan is None or not plan.fits(self.layers, self.config):
            plan = DecoderPlan(
                self.layers, self.config, self._lowbit_family, self._lowbit_int8_cache
            )
            self._lowbit_plan.value = plan
        return plan  # type: ignore[no-any-return]

    def rotary_tables(self, position_ids: torch.Tensor) -> list[Rotary]:
        """The model's own cos and sin, so that every kind of scaling stays its business."""
        like = torch.empty(0, dtype=torch.float32)
        with _rotary_lock:
            return [
                self.rotary_emb(like, position_ids, *([] if kind is None else [kind]))
                for kind in rotary_kinds(self.config, self._lowbit_family)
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
        dropouts = self._lowbit_family.dropouts
        if self.training and any(getattr(config, name) for name in dropouts):
            return "dropout is active in training mode"
        if self.training and self.gradient_checkpointing:
            return _CHECKPOINTING
        return None

    def _checkpointed(self, **inputs: Any) -> Any:
        """Makes no plan, which would copy the adapters after every step and then not be used."""
        self._lowbit_last_reasons.value = [_CHECKPOINTING] * len(self.layers)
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
        pages = DynamicCache() if cache is None else cache
        problem, call = self.settings_problem(kwargs), None
        if not plan.uses_pages or (store := adopt(pages, plan.page_shape)) is None:
            problem = problem or f"the cache is a {type(pages).__name__} of float tensors"
            pages = cache
        else:
            store.require_batch(batch)
            first: PagedLayer = pages.layers[0]
            padding = attention_mask
            if isinstance(padding, dict):
                window = getattr(self.config, "sliding_window", None)
                padding = as_padding_mask(padding, window, first.slots, tokens)
            if mask_problem := padding_problem(first, padding, batch, tokens):
                store.announce(first.slots, None)
                problem = problem or mask_problem
            else:
                call = PackedCall(first, padding, tokens)
                if position_ids is None:
                    position_ids = call.positions()
                elif (
                    attention_mask is None and not keeps_cache and (position_ids.diff() != 1).any()
                ):
                    problem = problem or "the input packs several sequences into one row"
        if hidden.requires_grad and torch.is_grad_enabled():
            problem = problem or "the input needs gradients"

        reasons = [reason or problem for reason in plan.reasons_now()]
        self._report(reasons, is_expected=not plan.is_on_cpu)
        fused = {id(plan.layers[i]): i for i, reason in enumerate(reasons) if reason is None}
        wants_states = kwargs.get("output_hidden_states", self.config.output_hidden_states)
        if plan.whole_stack and not (any(reasons) or wants_states or plan.layers_have_hooks()):
            assert call is not None and position_ids is not None
            private = inputs_embeds is None and not self.embed_tokens._forward_hooks
            hidden = hidden if private else hidden.detach().clone()
            hidden = call.run(
                plan.whole_stack, pages.layers, hidden, self.rotary_tables(position_ids)
            )
            is_mixture = self._lowbit_family.renormalizes is not None
            kind = MoeModelOutputWithPast if is_mixture else BaseModelOutputWithPast
            output = kind(self.norm(hidden), pages if keeps_cache else None)
            as_dict = kwargs.get("return_dict", self.config.return_dict)
            return output.to_tuple() if as_dict is False else output

        if fused:
            assert call is not None
            rotary_count = len(rotary_kinds(self.config, self._lowbit_family))
            kwargs["lowbit_route"] = _LayerRoute(plan, call, pages, fused, rotary_count)
        return super().forward(
            attention_mask=attention_mask,
            position_ids=position_ids,
            inputs_embeds=hidden,
            use_cache=use_cache,
            **{CACHE_ARGUMENT: pages if keeps_cache else None},
            **kwargs,
        )

    def _report(self, reasons: list[str | None], is_expected: bool) -> None:
        self._lowbit_last_reasons.value = reasons
        for reason in () if is_expected else set(reasons) - {None}:
            logger.warning_once(
                f"A layer runs transformers' own forward, slower than the fused one, because "
                f"{reason}. lowbit_llm.explain(model) shows each layer's path."
            )
