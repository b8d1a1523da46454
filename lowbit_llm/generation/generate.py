"""What changes inside transformers' `generate`: the cache that it builds, and its sampling loop."""

import copy
import warnings
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    StoppingCriteriaList,
)
from transformers.generation import GenerateDecoderOnlyOutput

from ..models.padding import padding_problem
from ..models.patch import is_assistant
from ..nn.cache import batch_of, is_plain_dynamic
from ..nn.cache_argument import CACHE_ARGUMENT, with_new_name
from ..nn.stock_state import StockState, state_of
from ..private_names import dropped_mask_length, overrides_generation
from .caches import keep_whole_past, use_pages
from .images import NO_IMAGES, PromptImages, take_images
from .loop import Chooser, decode, read_prompts
from .rope import rope_boundary
from .runner import Runner, runner_for
from .runtime import LanguageModel, runtime_of
from .sampling import RefuseNaN
from .speculation import Speculation, SpeculationStats
from .stream import Stream

# Model arguments whose meaning the lean loop knows.
_KNOWN_ARGUMENTS = {CACHE_ARGUMENT, "attention_mask", "position_ids", "use_cache", "logits_to_keep"}
_FOR_ASSISTED_DECODING = {"assistant_model", "assistant_tokenizer", "inputs_tensor", "tokenizer"}
# A processor marks an image's tokens in these. All zero, they say that there is only text.
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
# Stands for the tokens of a cache that was filled by plain forward calls.
_UNKNOWN_TOKEN = -1


@dataclass
class _Call:
    """transformers hands its loops no argument that it does not know."""

    lookahead: int | None = None
    has_speculated: bool = False
    # The option that names a drafter which only our loop runs, if one does.
    own_drafter: str | None = None
    keeps_cache: bool = False  # the caller passed one, and may crop it later


_call: ContextVar[_Call] = ContextVar("call")


def _streams(
    runner: Runner,
    cache: Any,
    ids: torch.Tensor,
    mask: Any,
    positions: Any,
    images: list[PromptImages],
) -> list[Stream] | None:
    """One for each row of the new ids, unless the mask or positions need the model's forward."""
    past, batch = int(cache.get_seq_length()), batch_of(cache) if runner.is_fused else None
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask[:, past:].bool()
    if batch is not None:
        batch.require_batch(len(ids))
        if padding_problem(batch, mask, ids.shape[1]):
            return None
        states, lengths = list[Any](batch.rows), [row.length for row in batch.rows]
    elif len(ids) > 1 or not (mask is None or mask.all()):
        return None
    else:
        states, lengths = [state_of(cache)], [past]
    counted = torch.tensor(lengths)[:, None] + real.cumsum(1) - 1
    if positions is not None and ((positions[..., -ids.shape[1] :] != counted) & real).any():
        return None
    streams = []
    for state, length, row, is_real, own in zip(states, lengths, ids, real, images, strict=True):
        state.tokens += [_UNKNOWN_TOKEN] * (length - len(state.tokens))
        streams.append(
            Stream(runner, cache, state, state.tokens + row[is_real].tolist(), images=own)
        )
    return streams


def _read_prompts(runner: Runner, streams: list[Stream], mask: Any) -> torch.Tensor:
    """With padding, a cache's rows must all have come to the same slot, or none may move."""
    batch = batch_of(streams[0].cache) if runner.is_fused else None
    if batch is None:
        return read_prompts(runner, streams)
    past = batch.slots
    end = past + streams[0].unread if mask is None else mask.shape[1]
    batch.announce(None if mask is None else mask[:, past:].bool())
    before = copy.deepcopy(batch.rows) if len(streams) > 1 or batch.real is not None else None
    try:
        logits = read_prompts(runner, streams)
    except BaseException:
        batch.rows[:] = before or batch.rows
        raise
    batch.count_slots(end)
    return logits


def _lean_loop(
    model: LanguageModel,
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
    cache: Any = given.get(CACHE_ARGUMENT)
    past = 0 if cache is None else int(cache.get_seq_length())
    images = [NO_IMAGES] * len(input_ids) if past else take_images(model, input_ids, given)
    if not given.get("mm_encoder_outputs"):
        given.pop("mm_encoder_outputs", None)
    for name in _TOKEN_TYPES:
        if name in given and not given[name].any():
            del given[name]
    call = _call.get(_Call())
    speculation = Speculation.requested(model, config, call.lookahead, assistant)
    mask, positions = (
        given[name].cpu() if name in given else None for name in ("attention_mask", "position_ids")
    )
    # A passed cache is followed either by the whole text or, with a longer mask, by the rest.
    mask_length = dropped_mask_length(config) if mask is None else mask.shape[-1]
    new_ids = input_ids[:, past:] if mask_length == input_ids.shape[1] else input_ids
    is_plain = (
        not given.pop("synced_gpus", False)
        and given.keys() <= _KNOWN_ARGUMENTS
        and given.get("use_cache")
        and hasattr(cache, "layers")
        and not (config.output_attentions or config.output_hidden_states)
        and config.prefill_chunk_size is None
        and getattr(config, "speculation_type", None) is None
        and new_ids.shape[1] > 0
        and (mask is None or bool(mask[:, -1].all()))
        # Past the boundary, some models rebuild their cache as they prepare their inputs.
        and (mask_length or 0) - input_ids.shape[1] + config.max_length
        <= rope_boundary(model.config)[0]
    )
    if not is_plain:
        return None

    runner = runner_for(model, cache)
    is_one_text = len(input_ids) == 1 and past + new_ids.shape[1] == input_ids.shape[1]
    # Without the ops, this loop is better than transformers' only if it is to draft.
    if not runner.is_fused and not (
        speculation.is_explicit and is_one_text and not StockState(cache.layers).is_recurrent
    ):
        return None
    if (streams := _streams(runner, cache, new_ids.cpu(), mask, positions, images)) is None:
        return None
    lone, speculator = streams[0], None
    if is_one_text:
        text = (input_ids[0] if mask is None else input_ids[0, mask[0].bool()]).tolist()
        if len(text) == len(lone.tokens):
            longest = config.max_length - (input_ids.shape[1] - len(text))
            speculator = speculation.start(model, cache, longest, runner.is_fused)
            streams = [Stream(runner, cache, lone.state, text, speculator, images=lone.images)]
        call.has_speculated = speculator is not None
    if not (call.keeps_cache or config.return_dict_in_generate) and (batch := batch_of(cache)):
        for row in batch.rows:
            row.frees_past = True

    scores, logits = [], []
    chooser = Chooser(input_ids, processors, criteria, config)
    for step in decode(runner, streams, _read_prompts(runner, streams, mask), chooser):
        if streamer is not None:
            streamer.put(step.tokens.cpu())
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


def caches_by_default(model: LanguageModel) -> bool:
    """Training leaves use_cache=False in a checkpoint, which says nothing about generating.

    Only while gradient checkpointing is in effect do the layers drop their cache.
    """
    return not (model.training and model.is_gradient_checkpointing)


class FastGeneration(LanguageModel):
    @overrides_generation
    def generate(self, *args: Any, lookahead: int | None = None, **kwargs: Any) -> Any:
        token = _call.set(call := _Call(lookahead))
        if is_assistant(kwargs.get("assistant_model")):
            call.own_drafter = "assistant_model"
        try:
            output = super().generate(*args, **with_new_name(kwargs))  # type: ignore[misc]
        finally:
            _call.reset(token)
        asked = "lookahead" if lookahead else lookahead is None and call.own_drafter
        if asked and not call.has_speculated and "custom_generate" not in kwargs:
            warnings.warn(
                f"{asked} was not applied. It needs one whole text, a cache that can be rewound, "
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
        if getattr(config, "use_mtp", None) and runtime_of(self).origin and _call.get(None):
            _call.get().own_drafter = "use_mtp"
        return config, model_kwargs

    def _prepare_cache_for_generation(
        self,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        call = _call.get(_Call())
        given = call.keeps_cache = model_kwargs.get(CACHE_ARGUMENT) is not None
        prepare = super()._prepare_cache_for_generation  # type: ignore[misc]
        result = prepare(generation_config, model_kwargs, *args, **kwargs)
        cache = model_kwargs.get(CACHE_ARGUMENT)
        if not given and (call.lookahead or call.own_drafter) and is_plain_dynamic(cache):
            keep_whole_past(self, cache)
        elif not given:
            use_pages(self, cache)
        return result

    @overrides_generation
    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> LogitsProcessorList:
        processors = super()._get_logits_processor(*args, **kwargs)  # type: ignore[misc]
        return LogitsProcessorList([*processors, RefuseNaN()])

    def _lean_or(self, stock_loop: Any, input_ids: torch.Tensor, **options: Any) -> Any:
        names = "logits_processor", "stopping_criteria", "generation_config"
        rest = {name: value for name, value in options.items() if name not in names}
        processors, criteria, config = (options[name] for name in names)
        output = _lean_loop(self, input_ids, processors, criteria, config, rest)
        return stock_loop(input_ids, **options) if output is None else output

    @overrides_generation
    def _sample(self, input_ids: torch.Tensor, **options: Any) -> Any:
        return self._lean_or(super()._sample, input_ids, **options)  # type: ignore[misc]

    @overrides_generation
    def _assisted_decoding(self, input_ids: torch.Tensor, **options: Any) -> Any:
        stock: Any = super()

        def without_drafts(input_ids: torch.Tensor, **options: Any) -> Any:
            rest = {name: options[name] for name in options.keys() - _FOR_ASSISTED_DECODING}
            return stock._sample(input_ids, **rest)

        loop = without_drafts if _call.get(_Call()).own_drafter else stock._assisted_decoding
        return self._lean_or(loop, input_ids, **options)
