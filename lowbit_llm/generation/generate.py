"""What changes inside transformers' `generate`: the cache that it builds, and its sampling loop."""

import warnings
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from transformers import (
    GenerationConfig,
    GenerationMixin,
    LogitsProcessorList,
    StoppingCriteriaList,
)
from transformers.generation import GenerateDecoderOnlyOutput

from ..nn.cache import holds_every_token, is_plain_dynamic
from ..nn.cache_argument import CACHE_ARGUMENT, with_new_name
from .loop import Chooser, decode
from .sampling import RefuseNaN
from .speculation import Speculation, SpeculationStats, SpeculativeStepper
from .steppers import (
    CachedStepper,
    ForwardStepper,
    FusedStepper,
    Stepper,
    keep_whole_past,
    rope_boundary,
    use_pages,
)

# Model arguments whose meaning the lean loop knows.
_KNOWN_ARGUMENTS = {CACHE_ARGUMENT, "attention_mask", "position_ids", "use_cache", "logits_to_keep"}


@dataclass
class _Call:
    """transformers hands its loops no argument that it does not know."""

    lookahead: int | None = None
    has_speculated: bool = False


_call: ContextVar[_Call] = ContextVar("call")


def _lean_loop(
    model: Any,
    input_ids: torch.Tensor,
    processors: LogitsProcessorList,
    criteria: StoppingCriteriaList,
    config: GenerationConfig,
    options: dict[str, Any],
) -> Any:
    """The result of `generate`, or None if only transformers' own loop can give it."""
    given = {name: value for name, value in options.items() if value is not None}
    streamer, assistant = given.pop("streamer", None), given.pop("assistant_model", None)
    given.pop("inputs_tensor", None), given.pop("tokenizer", None)
    call = _call.get(_Call())
    speculation = Speculation.requested(config, call.lookahead, assistant)
    cache, mask, positions = map(given.get, (CACHE_ARGUMENT, "attention_mask", "position_ids"))
    # A passed cache is followed either by the whole text or, with a longer mask, by the rest.
    mask_length = getattr(config, "_mask_length", None) if mask is None else mask.shape[-1]
    past = 0 if cache is None else cache.get_seq_length()
    new_ids = input_ids[:, past:] if mask_length == input_ids.shape[1] else input_ids
    is_plain = (
        not given.pop("synced_gpus", False)
        and given.keys() <= _KNOWN_ARGUMENTS
        and given.get("use_cache")
        and not (config.output_attentions or config.output_hidden_states)
        and config.prefill_chunk_size is None
        and new_ids.shape[1] > 0
        and (mask is None or bool(mask[:, -1].all()))
        # Past the boundary, some models rebuild their cache as they prepare their inputs.
        and (mask_length or 0) - input_ids.shape[1] + config.max_length
        <= rope_boundary(model.config)[0]
    )
    if not is_plain:
        return None

    positions = None if positions is None else positions[..., -new_ids.shape[1] :]
    is_fused = not speculation.use_mtp and FusedStepper.applies(model, cache, new_ids.shape, mask)
    is_one_text = len(input_ids) == 1 and past + new_ids.shape[1] == input_ids.shape[1]
    if not is_fused:
        counted = torch.arange(past, past + new_ids.shape[1], device=input_ids.device)
        if not (
            speculation.is_explicit
            and is_one_text
            and input_ids.is_cpu
            and hasattr(cache, "layers")
            and holds_every_token(cache)
            and (mask is None or mask.all())
            and (positions is None or (positions == counted).all())
        ):
            return None
    speculator = speculation.start(model, config.max_length, is_fused) if is_one_text else None
    inner: CachedStepper
    if is_fused:
        inner = FusedStepper(model, cache, mask, positions)
    else:
        inner = ForwardStepper(model, cache, past > 0, speculator.on_hidden if speculator else None)
    stepper: Stepper = inner
    if speculator is not None:
        stepper = SpeculativeStepper(inner, speculator, input_ids[0].tolist())
        call.has_speculated = True

    scores, logits = [], []
    chooser = Chooser(input_ids, processors, criteria, config)
    for step in decode(stepper, inner.feed(new_ids), chooser):
        if streamer is not None:
            streamer.put(step.tokens)
        if config.return_dict_in_generate and config.output_scores:
            scores.append(step.scores)
        if config.return_dict_in_generate and config.output_logits:
            logits.append(step.logits)
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return step.ids
    output = GenerateDecoderOnlyOutput(
        sequences=step.ids,
        scores=tuple(scores) or None,
        logits=tuple(logits) or None,
        **{CACHE_ARGUMENT: cache},
    )
    # Not one of its items, so that the output unpacks as transformers' does.
    vars(output)["speculation"] = speculator.stats if speculator else SpeculationStats()
    return output


def caches_by_default(model: Any) -> bool:
    """Training leaves use_cache=False in a checkpoint, which says nothing about generating.

    Only while gradient checkpointing is in effect do the layers drop their cache.
    """
    return not (model.training and model.is_gradient_checkpointing)


class FastGeneration:
    config: Any

    @wraps(GenerationMixin.generate)
    def generate(self, *args: Any, lookahead: int | None = None, **kwargs: Any) -> Any:
        token = _call.set(call := _Call(lookahead))
        try:
            output = super().generate(*args, **with_new_name(kwargs))  # type: ignore[misc]
        finally:
            _call.reset(token)
        if lookahead and not call.has_speculated:
            warnings.warn(
                "lookahead was not applied. It needs one whole text, a cache that can be rewound, "
                "and greedy search or sampling that returns no attentions or hidden states.",
                stacklevel=2,
            )
        return output

    def _prepare_generation_config(self, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        prepare = super()._prepare_generation_config  # type: ignore[misc]
        config, model_kwargs = prepare(generation_config, *args, **kwargs)
        asked = kwargs.get("use_cache"), getattr(generation_config, "use_cache", None)
        if asked == (None, None):
            config.use_cache = caches_by_default(self)
        return config, model_kwargs

    def _prepare_cache_for_generation(
        self,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        given = model_kwargs.get(CACHE_ARGUMENT) is not None
        prepare = super()._prepare_cache_for_generation  # type: ignore[misc]
        result = prepare(generation_config, model_kwargs, *args, **kwargs)
        cache = model_kwargs.get(CACHE_ARGUMENT)
        if not given and _call.get(_Call()).lookahead and is_plain_dynamic(cache):
            keep_whole_past(self, cache)
        elif not given:
            use_pages(self, cache)
        return result

    @wraps(GenerationMixin._get_logits_processor)
    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> LogitsProcessorList:
        processors = super()._get_logits_processor(*args, **kwargs)  # type: ignore[misc]
        return LogitsProcessorList([*processors, RefuseNaN()])

    def _lean_or(self, stock_loop: Any, input_ids: torch.Tensor, **options: Any) -> Any:
        names = "logits_processor", "stopping_criteria", "generation_config"
        rest = {name: value for name, value in options.items() if name not in names}
        processors, criteria, config = (options[name] for name in names)
        output = _lean_loop(self, input_ids, processors, criteria, config, rest)
        return stock_loop(input_ids, **options) if output is None else output

    # The stock signatures are kept, since transformers reads them.

    @wraps(GenerationMixin._sample)
    def _sample(self, input_ids: torch.Tensor, **options: Any) -> Any:
        return self._lean_or(super()._sample, input_ids, **options)  # type: ignore[misc]

    @wraps(GenerationMixin._assisted_decoding)
    def _assisted_decoding(self, input_ids: torch.Tensor, **options: Any) -> Any:
        stock_loop = super()._assisted_decoding  # type: ignore[misc]
        return self._lean_or(stock_loop, input_ids, **options)
