"""From a request's sampling fields to options of `generate`."""

from collections import Counter
from typing import Any

import torch
from transformers import RepetitionPenaltyLogitsProcessor

from ..generation.runtime import LanguageModel
from .protocol import ApiError, GenerationRequest

# Dividing by less would overflow, and changes nothing that greedy search does not.
_LOWEST_TEMPERATURE = 1e-4


class _BiasAndPenalties:
    """OpenAI's: they count the reply's tokens, and not the prompt's. Each reply needs its own."""

    def __init__(self, request: GenerationRequest, vocabulary: int) -> None:
        self._frequency = request.frequency_penalty or 0.0
        self._presence = request.presence_penalty or 0.0
        self._counts = Counter[int]()
        self._penalties: torch.Tensor | None = None  # [vocabulary]
        bias = request.logit_bias or {}
        if not all(key.isdecimal() and len(key) < 10 and int(key) < vocabulary for key in bias):
            message = f"The keys of logit_bias must be token ids below {vocabulary}."
            raise ApiError(400, message, "logit_bias")
        self._biased = torch.tensor(list(map(int, bias)), dtype=torch.long)
        self._biases = torch.tensor(list(bias.values()))

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._penalties is None:
            self._penalties = torch.zeros_like(scores[0])  # the last of `ids` is still the prompt's
        else:
            self._counts[token := int(ids[0, -1])] += 1
            count = torch.tensor(self._counts[token])
            self._penalties[token] = count * self._frequency + self._presence
        scores[0] -= self._penalties
        scores[0, self._biased] += self._biases
        return scores


class _RecentRepetitionPenalty:
    """llama.cpp's, which looks only at the last tokens."""

    def __init__(self, penalty: float, tokens: int) -> None:
        self._penalize: Any = RepetitionPenaltyLogitsProcessor(float(penalty))
        self._tokens = tokens

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> Any:
        return self._penalize(ids[:, -self._tokens :], scores) if self._tokens else scores


def generate_options(
    request: GenerationRequest, model: LanguageModel, defaults: dict[str, Any]
) -> dict[str, Any]:
    """What the request leaves open comes from `defaults`, the model's config, or else OpenAI."""
    names = "temperature", "top_p", "top_k", "min_p", "typical_p", "repetition_penalty", "lookahead"
    options = defaults | request.model_dump(include=set(names), exclude_none=True)
    temperature = options.get("temperature", 1.0)
    options["do_sample"] = temperature >= _LOWEST_TEMPERATURE
    if options["do_sample"]:
        options["top_k"] = max(0, options.get("top_k", model.generation_config.top_k or 0))
    else:
        options = {name: options[name] for name in options.keys() - {"top_k", "min_p", "typical_p"}}
    # A job that is to write nothing ends before its first token.
    options["max_new_tokens"] = request.max_tokens or 2**31
    if request.ignore_eos:
        options["eos_token_id"] = []
    options["logits_processor"] = []
    penalty = options.get("repetition_penalty", model.generation_config.repetition_penalty)
    if request.repeat_last_n is not None and penalty not in (None, 1):
        options["repetition_penalty"] = 1.0
        options["logits_processor"].append(_RecentRepetitionPenalty(penalty, request.repeat_last_n))
    if request.logit_bias or request.frequency_penalty or request.presence_penalty:
        vocabulary = model.config.get_text_config(decoder=True).vocab_size
        options["logits_processor"].append(_BiasAndPenalties(request, vocabulary))
    return options
