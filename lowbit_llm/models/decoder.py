"""The forwards that route a decoder and its layers to native code, call by call."""

import re
import sys
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers.cache_utils import Cache, DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast
from transformers.utils import logging

from ..kernels.memory import return_freed_memory
from ..kernels.pages import CacheFormat
from ..nn.batch_state import BatchState
from ..nn.cache import adopt, disown
from ..nn.cache_argument import CACHE_ARGUMENT
from ..nn.extend import Transient
from ..nn.recurrent_layer import RecurrentLayer
from ..state.layout import Layout
from ..state.program_state import Advance
from .family import Family, Inputs
from .packed_call import PackedCall
from .padding import as_padding_mask, padding_problem
from .plan import DecoderPlan
from .rotary import Rotary, as_halves, rotary_tables

logger = logging.get_logger("transformers.lowbit_llm")

_EXACT_ATTENTION = (None, "sdpa", "eager")
_CHECKPOINTING = "gradient checkpointing is on"
_RANDOM_IN_TRAINING = re.compile("dropout|pdrop|jitter")  # in the names of a config's fields


@dataclass
class _LayerRoute:
    """What a decoder tells its layers when transformers' own loop calls them one by one."""

    plan: DecoderPlan
    call: PackedCall
    advances: list[Advance]
    cache: Cache | None
    reasons: list[str | None]
    tables: list[Rotary]

    def own_forward(self, index: int) -> AbstractContextManager[None]:
        if self.cache is not None and isinstance(layer := self.cache.layers[index], RecurrentLayer):
            return layer.as_stock_layer(self.cache, self.advances)
        return nullcontext()


_route: ContextVar[_LayerRoute | None] = ContextVar("route", default=None)


class FusedLayer(nn.Module):
    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        route = _route.get()
        if route is None or self not in route.plan.layers:
            return super().forward(hidden_states, *args, **kwargs)
        index, family = route.plan.layers.index(self), route.plan.family
        # Gradients can begin in an earlier layer, such as one with an adapter.
        if route.reasons[index] or (hidden_states.requires_grad and torch.is_grad_enabled()):
            if route.plan.is_indivisible:
                raise ValueError(
                    "A hook made a layer's input need gradients, which this model's fused layers "
                    "cannot give. Call model.enable_input_require_grads() first."
                )
            with route.own_forward(index):
                return super().forward(hidden_states, *args, **kwargs)
        tables = route.tables
        if (own := kwargs.get("position_embeddings")) is not None:
            kinds = len(tables) - bool(family.query_scale)
            tables = [as_halves(family, own)] * kinds + tables[kinds:]
        program, hidden = route.plan.layer_programs[index], hidden_states.detach().clone()
        output = route.call.run(program, route.advances, hidden, tables)
        return (output, None) if family.layer_gives_pair else output


def _on_cpu(mask: Any) -> Any:
    return mask.cpu() if isinstance(mask, torch.Tensor) else mask


def _packs_sequences(position_ids: torch.Tensor) -> bool:
    if position_ids.dim() == 3:
        return len(position_ids) == 4 and _packs_sequences(position_ids[0])
    return bool((position_ids.diff() != 1).any())


@dataclass
class Fusion:
    """What a fused decoder keeps beside its modules."""

    family: Family
    cache_format: CacheFormat
    strict: bool = False  # a kernel that fails its check is an error
    plan: Transient = field(default_factory=Transient)
    last_reasons: Transient = field(default_factory=Transient)  # by layer; None where it was fused
    known_reasons: frozenset[str | None] = frozenset()  # those that the load has warned of


class FusedDecoder(nn.Module):
    """For a model such as LlamaModel: embedding, layers, rotary embedding and final norm."""

    config: Any

    _lowbit_fusion: Fusion

    def fusion_plan(self) -> DecoderPlan:
        fusion = self._lowbit_fusion
        plan = fusion.plan.value
        if plan is None or not plan.fits(self.config):
            layout = Layout(fusion.cache_format)
            plan = fusion.plan.value = DecoderPlan(self, fusion.family, layout, fusion.strict)
        return plan  # type: ignore[no-any-return]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._lowbit_fusion.plan.value = None  # it would keep the old device's memory
        return super()._apply(*args, **kwargs)

    def rotary_tables(self, position_ids: torch.Tensor) -> list[Rotary]:
        return rotary_tables(self, self._lowbit_fusion.family, position_ids)

    def own_layout(self) -> Layout | None:
        """That of the stores which a new cache should have, or None for transformers' own."""
        plan = self.fusion_plan()
        is_stuck = plan.is_indivisible and (self.settings_problem({}) or any(plan.reasons_now()))
        return plan.layout if plan.uses_own_state and not is_stuck else None

    @property
    def _is_checkpointing(self) -> bool:
        return self.training and vars(self).get("gradient_checkpointing", False)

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
        if options.get("cu_seq_lens_q") is not None or options.get("seq_idx") is not None:
            return "the input packs several sequences into one row"
        if options.get("return_shared_kv_states"):
            return "the shared keys and values were asked for"
        if self.training and any(
            value for name, value in vars(config).items() if _RANDOM_IN_TRAINING.search(name)
        ):
            return "dropout is active in training mode"
        return _CHECKPOINTING if self._is_checkpointing else None

    def _checkpointed(self, **inputs: Any) -> Any:
        """Makes no plan, which would copy the adapters after every step and then not be used."""
        self._lowbit_fusion.last_reasons.value = [_CHECKPOINTING] * self.config.num_hidden_layers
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
        kwargs = {name: value for name, value in kwargs.items() if value is not None}
        old_name = kwargs.pop("past_key_values", None)
        cache = old_name if cache is None else cache
        family = self._lowbit_fusion.family
        embedding = self.get_submodule(family.embedding)
        hidden = family.look_up(self, input_ids) if inputs_embeds is None else inputs_embeds.float()
        if hidden.dim() != 3 or 0 in hidden.shape:
            raise ValueError(
                f"The input must be [batch, tokens] with at least one token, "
                f"not {list(hidden.shape[:-1])}."
            )
        batch, tokens, _ = hidden.shape
        use_cache = self.config.use_cache if use_cache is None else use_cache
        use_cache = use_cache and not self._is_checkpointing
        # Side inputs are looked up by id, in the model's own forward too.
        by_id = input_ids is not None and family.side_inputs is not None
        inputs: dict[str, Any] = {"input_ids": input_ids} if by_id else {"inputs_embeds": hidden}
        inputs |= {"attention_mask": attention_mask, **kwargs}
        if self._is_checkpointing and cache is None:
            return self._checkpointed(position_ids=position_ids, **inputs)
        plan = self.fusion_plan()

        keeps_cache = cache is not None or use_cache
        own_cache = DynamicCache() if cache is None else cache
        state = adopt(own_cache, plan.layout) if plan.uses_own_state else None
        problem, call, reasons = self.settings_problem(kwargs), None, plan.reasons_now()
        if state is None:
            problem = problem or f"the cache is a {type(own_cache).__name__} of float tensors"
        else:
            cache = own_cache if keeps_cache else None
            state.require_batch(batch)
            call, mask_problem = self._packed_call(state, attention_mask, tokens, plan)
            problem = problem or mask_problem
            if position_ids is None:
                position_ids = None if mask_problem else call.positions().to(hidden.device)
            elif attention_mask is None and not keeps_cache and _packs_sequences(position_ids):
                problem = problem or "the input packs several sequences into one row"
            if plan.side_width and not (problem or any(reasons)):
                given = Inputs(input_ids, hidden, kwargs, call.pack, call.sequences)
                call.side = plan.side_rows(self, given)
        flows = (hidden, call.side if call else None)
        if torch.is_grad_enabled() and any(
            each is not None and each.requires_grad for each in flows
        ):
            problem = problem or "the input needs gradients"
        reasons = [reason or problem for reason in reasons]
        self._report(reasons)
        if state is not None and plan.is_indivisible and reasons[0]:
            disown(own_cache, self.config, reasons[0])
            state = None

        inputs |= {"position_ids": position_ids, "use_cache": use_cache, CACHE_ARGUMENT: cache}
        if state is None or call is None:
            return super().forward(**inputs)
        tables = [] if position_ids is None else self.rotary_tables(position_ids)
        wants_states = kwargs.get("output_hidden_states", self.config.output_hidden_states)
        # Qwen3-VL's loop adds image features between its first layers.
        needs_loop = wants_states or kwargs.get("deepstack_visual_embeds") is not None
        if plan.program is None or any(reasons) or needs_loop or plan.layers_have_hooks():
            inputs.pop("logits_to_keep", None)  # Gemma 4's loop would drop tokens on the way
            with state.advancing(tokens, can_log=not any(reasons)) as advances:
                token = _route.set(_LayerRoute(plan, call, advances, cache, reasons, tables))
                try:
                    return super().forward(**inputs)
                finally:
                    _route.reset(token)

        if family.start:
            hidden = family.start(self, hidden).detach()
        elif inputs_embeds is not None or embedding._forward_hooks:
            hidden = hidden.detach().clone()
        with state.advancing(tokens, can_log=True) as advances:
            hidden = call.run(plan.program, advances, hidden, tables)
        output = self._output_class()(self.get_submodule(family.final)(hidden), cache)
        as_dict = kwargs.get("return_dict", self.config.return_dict)
        return output.to_tuple() if as_dict is False else output

    def _output_class(self) -> Any:
        if name := self._lowbit_fusion.family.output_class:
            return getattr(sys.modules[type(self).__module__], name)
        is_moe = hasattr(self.config, "output_router_logits")
        return MoeModelOutputWithPast if is_moe else BaseModelOutputWithPast

    def _packed_call(
        self, state: BatchState, mask: Any, tokens: int, plan: DecoderPlan
    ) -> tuple[PackedCall, str | None]:
        """And why the ops cannot apply the mask, if they cannot. Every slot is then a token."""
        ahead, mask = None, _on_cpu(mask)
        if isinstance(mask, dict):
            mask = {kind: _on_cpu(each) for kind, each in mask.items()}
            window = getattr(self.config, "sliding_window", None)
            mask, ahead = as_padding_mask(
                mask, window, state.slots, tokens, plan.family.sees_whole_span
            )
        problem = padding_problem(state, mask, tokens)
        return PackedCall(
            state, None if problem else mask, tokens, plan.chunk_tokens, ahead
        ), problem

    def _report(self, reasons: list[str | None]) -> None:
        """What held when the model was loaded has been said then."""
        self._lowbit_fusion.last_reasons.value = reasons
        for reason in set(reasons) - {None, *self._lowbit_fusion.known_reasons}:
            logger.warning_once(
                f"A layer runs transformers' own forward, slower than the fused one, because "
                f"{reason}. lowbit_llm.explain(model) shows each layer's path."
            )
