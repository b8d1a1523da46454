"""From a request's sampling fields to options of `generate`."""

from collections import Counter
from typing import Any

import torch

from ..generation.runtime import LanguageModel
from .protocol import ApiError, GenerationRequest

# Dividing by less would overflow, and changes nothing that greedy search does not.
_LOWEST_TEMPERATURE = 1e-4


class _BiasAndPenalties:
    """OpenAI's: they count the reply's tokens, and not the prompt's. Each reply needs a copy."""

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


def generate_options(
    request: GenerationRequest, model: LanguageModel, defaults: dict[str, Any]
) -> dict[str, Any]:
    """What the request leaves open comes from `defaults`, the model's config, or else OpenAI."""
    names = "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "lookahead"
    options = defaults | request.model_dump(include=set(names), exclude_none=True)
    temperature = options.get("temperature", 1.0)
    options["do_sample"] = temperature >= _LOWEST_TEMPERATURE
    if options["do_sample"]:
        options["top_k"] = max(0, options.get("top_k", model.generation_config.top_k or 0))
    else:
        options.pop("top_k", None), options.pop("min_p", None)
    limits = {request.max_tokens, getattr(request, "max_completion_tokens", None)} - {None}
    if len(limits) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens differ. Send one.", "max_tokens")
    options["max_new_tokens"] = min(limits, default=2**31)  # type: ignore[type-var]
    if request.ignore_eos:
        options["eos_token_id"] = []
    options["logits_processor"] = []
    if request.logit_bias or request.frequency_penalty or request.presence_penalty:
        vocabulary = model.config.get_text_config(decoder=True).vocab_size
        options["logits_processor"].append(_BiasAndPenalties(request, vocabulary))
    return options
