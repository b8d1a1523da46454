"""What changes inside transformers' `generate`: the cache that it builds, and its sampling loop."""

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

from ..models.decoder import FusedDecoder
from ..nn.cache import adopt, is_plain_dynamic, page_plain_layers
from ..nn.cache_argument import CACHE_ARGUMENT, with_new_name
from .loop import decode
from .steppers import FusedStepper, rope_boundary

# Model arguments whose meaning the lean loop knows.
_KNOWN_ARGUMENTS = {CACHE_ARGUMENT, "attention_mask", "position_ids", "use_cache", "logits_to_keep"}


def use_pages(model: Any, cache: Any) -> None:
    """Gives a new DynamicCache our layers, if the model is optimized."""
    format = getattr(model, "_lowbit_cache_format", None)
    if format is None or not is_plain_dynamic(cache):
        return
    decoder = model.get_decoder()
    if isinstance(decoder, FusedDecoder) and decoder.fusion_plan().page_shape.is_supported:
        adopt(cache, decoder.fusion_plan().page_shape)
    elif (
        model.config.get_text_config(decoder=True)._attn_implementation == "sdpa"
        or format == "int8"
    ):
        page_plain_layers(cache, int8=format == "int8")


class FastGeneration:
    config: Any

    @wraps(GenerationMixin.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return super().generate(*args, **with_new_name(kwargs))  # type: ignore[misc]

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
        if not given:
            use_pages(self, model_kwargs.get(CACHE_ARGUMENT))
        return result

    def _sample(
        self,
        input_ids: torch.Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        config, cache = generation_config, model_kwargs.get(CACHE_ARGUMENT)
        mask, positions = model_kwargs.get("attention_mask"), model_kwargs.get("position_ids")
        # A passed cache is followed either by the whole text or, with a longer mask, by the rest.
        mask_length = getattr(config, "_mask_length", None) if mask is None else mask.shape[-1]
        past = 0 if cache is None else cache.get_seq_length()
        new_ids = input_ids[:, past:] if mask_length == input_ids.shape[1] else input_ids
        is_plain = (
            {name for name, value in model_kwargs.items() if value is not None} <= _KNOWN_ARGUMENTS
            and model_kwargs.get("use_cache")
            and not (synced_gpus or config.output_attentions or config.output_hidden_states)
            and config.prefill_chunk_size is None
            and new_ids.shape[1] > 0
            and (mask is None or bool(mask[:, -1].all()))
            # Past the boundary, some models rebuild their cache as they prepare their inputs.
            and (mask_length or 0) - input_ids.shape[1] + config.max_length
            <= rope_boundary(self.config)[0]
        )
        if not is_plain or not FusedStepper.applies(self, cache, new_ids, mask):
            return super()._sample(  # type: ignore[misc]
                input_ids,
                logits_processor,
                stopping_criteria,
                config,
                synced_gpus=synced_gpus,
                streamer=streamer,
                **model_kwargs,
            )

        positions = None if positions is None else positions[:, -new_ids.shape[1] :]
        stepper = FusedStepper(self, cache, mask, positions)
        scores, logits = [], []
        for step in decode(
            stepper, input_ids, stepper.feed(new_ids), logits_processor, stopping_criteria, config
        ):
            if streamer is not None:
                streamer.put(step.ids[:, -1])
            if config.return_dict_in_generate and config.output_scores:
                scores.append(step.scores)
            if config.return_dict_in_generate and config.output_logits:
                logits.append(step.logits)
        if streamer is not None:
            streamer.end()
        if not config.return_dict_in_generate:
            return step.ids
        return GenerateDecoderOnlyOutput(
            sequences=step.ids,
            scores=tuple(scores) or None,
            logits=tuple(logits) or None,
            **{CACHE_ARGUMENT: cache},
        )
