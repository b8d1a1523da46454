"""A turn's keyword arguments: those for `generate`, checked by it, and those for the template."""

import warnings
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import GenerationMode

from ..generation.generate import caches_by_default
from ..generation.loop import Chooser
from ..generation.runtime import LanguageModel
from ..generation.speculation import Speculation
from ..private_names import has_own_cache_class

_GENERATE_PARAMETERS = {
    "generation_config",
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "streamer",
    "lookahead",
    "assistant_model",
}
# Replies end somewhere even if the model states no window.
_DEFAULT_WINDOW = 8192
# The options that only sampling uses, each with the value that changes nothing.
_SAMPLING = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "top_h": None,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
}
# Dividing by less would overflow, and changes nothing that greedy search does not.
_LOWEST_TEMPERATURE = 1e-4
_BEAMS_ONLY = {"length_penalty": 1.0, "early_stopping": False, "diversity_penalty": 0.0}
# These shape the result of `generate`, or steer parts of it that a chat does not run.
_FOR_GENERATE_ONLY = (
    "return_dict_in_generate",
    "output_scores",
    "output_logits",
    "output_attentions",
    "output_hidden_states",
    "cache_config",
    "max_cache_len",
    "prefill_chunk_size",
    "compile_config",
    "continuous_batching_config",
    "low_memory",
    "decoder_start_token_id",
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "assistant_confidence_threshold",
    "assistant_early_exit",
    "assistant_ensemble_weight",
    "assistant_lookbehind",
    "target_lookbehind",
    "speculation_type",
)


class WindowFullError(ValueError):
    """The prompt leaves no room for a reply."""


def split_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """For `generate`, and for the chat template."""
    names = _GENERATE_PARAMETERS | vars(GenerationConfig()).keys()
    for_generate = {name: value for name, value in options.items() if name in names}
    return for_generate, {name: options[name] for name in options.keys() - names}


def with_defaults(options: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """A turn that asks for greedy search has no use for the defaults of sampling."""
    if options.get("do_sample") is False:
        defaults = {name: value for name, value in defaults.items() if name not in _SAMPLING}
    return defaults | options


def _setting(model: LanguageModel, options: dict[str, Any], name: str) -> Any:
    """As `generate` resolves it: an argument, then a passed config, then the model's."""
    configs = options.get("generation_config"), model.generation_config
    values = options.get(name), *(getattr(config, name, None) for config in configs)
    return next((value for value in values if value is not None), None)


def token_limit(model: LanguageModel, options: dict[str, Any]) -> int:
    """The most tokens that prompt and reply may have together."""
    config = model.config.get_text_config(decoder=True)
    window = getattr(config, "max_position_embeddings", None) or _DEFAULT_WINDOW
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "dynamic":
        window *= rope["factor"]
    elif rope.get("rope_type") == "yarn":
        original = rope.get("original_max_position_embeddings") or window
        window = max(window, original * (rope.get("factor") or 1))
    max_length = options.get("max_length")
    if not max_length and _setting(model, options, "max_new_tokens") is None:
        max_length = getattr(options.get("generation_config"), "max_length", None)
    return int(min(window, max_length or window))


def _warn_unused(names: list[str], reason: str) -> None:
    if names:
        warnings.warn(f"{', '.join(names)} will have no effect {reason}.", stacklevel=2)


def _with_sampling_decided(model: LanguageModel, options: dict[str, Any]) -> dict[str, Any]:
    """A sampling option turns sampling on, unless do_sample or a temperature of 0 says not to."""
    given = {name: options[name] for name in _SAMPLING if name in options}
    asked = options.get("do_sample", getattr(options.get("generation_config"), "do_sample", None))
    temperature = given.get("temperature")
    # ChatGLM's methods pass their defaults, which the user has not asked for.
    defaults = getattr(getattr(model, "chat_dialect", None), "default_options", {})
    greedy = {name: options[name] for name in options.keys() - given.keys()} | {"do_sample": False}
    if isinstance(temperature, Real) and 0 <= float(temperature) < _LOWEST_TEMPERATURE:
        if asked and "do_sample" not in defaults:
            _warn_unused(["do_sample"], "at a temperature of 0")
        return greedy
    if not given or options.get("penalty_alpha"):  # contrastive search has its own use for top_k
        return options
    if asked is not None and not asked:
        unused = [n for n in given if given[n] not in (_SAMPLING[n], defaults.get(n))]
        _warn_unused(unused, "with do_sample=False. Pass do_sample=True to sample")
        return greedy
    if isinstance(temperature, Real):  # transformers refuses an int
        options = options | {"temperature": float(temperature)}
    return options | {"do_sample": True}


def _without_unused(model: LanguageModel, options: dict[str, Any]) -> dict[str, Any]:
    passed = options.get("generation_config")
    for name in ("num_return_sequences", "cache_implementation"):
        if options.get(name) not in (None, 1):
            raise ValueError(f"{name} does not apply to a chat. Use model.generate for it.")
    unused = [name for name in _FOR_GENERATE_ONLY if options.get(name)]
    if (getattr(passed, "num_return_sequences", None) or 1) > 1:
        unused.append("num_return_sequences")
    _warn_unused(unused, "on a chat. Use model.generate for that")
    if (_setting(model, options, "num_beams") or 1) == 1:
        for_beams = [n for n, neutral in _BEAMS_ONLY.items() if options.get(n, neutral) != neutral]
        _warn_unused(for_beams, "without beams. Pass num_beams")
        unused += for_beams
    return {name: value for name, value in options.items() if name not in unused}


@dataclass
class Decoding:
    """Everything that `generate` prepares before its loop."""

    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    config: GenerationConfig
    stop_ids: set[int]
    stop_strings: list[str]
    streamer: Any
    speculation: Speculation
    generate_options: dict[str, Any]  # the same request, for `generate` itself
    has_own_cache: bool = False  # as RWKV has, which only `generate` can make

    @property
    def is_token_by_token(self) -> bool:
        modes = GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE
        mode = self.config.get_generation_mode()
        return mode in (*modes, GenerationMode.ASSISTED_GENERATION) and not self.has_own_cache

    def chooser(self, ids: torch.Tensor, generator: torch.Generator | None = None) -> Chooser:
        return Chooser(ids, self.processors, self.criteria, self.config, generator)


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def end_ids(model: LanguageModel, extra_stop_ids: list[int]) -> list[int]:
    """The tokens that end a reply, unless its options name others."""
    return list(dict.fromkeys(_as_list(model.generation_config.eos_token_id) + extra_stop_ids))


def prepare_decoding(
    model: LanguageModel,
    ids: torch.Tensor,
    options: dict[str, Any],
    extra_stop_ids: list[int],
    most_tokens: int = 2**31,
) -> Decoding:
    options = {name: value for name, value in options.items() if value is not None}
    limit, length = min(token_limit(model, options), most_tokens), ids.shape[1]
    if length >= limit:
        raise WindowFullError(
            f"The conversation has {length} tokens, and the model's window or max_length is "
            f"{limit}. Shorten the history or the question, raise max_length, or use "
            'Chat(..., when_full="drop") to drop old turns.'
        )
    options = _with_sampling_decided(model, _without_unused(model, options))
    if getattr(options.get("generation_config"), "use_cache", None) is None:
        options.setdefault("use_cache", caches_by_default(model))
    stop_strings = _as_list(_setting(model, options, "stop_strings"))
    if not all(isinstance(string, str) and string for string in stop_strings):
        raise ValueError(f"stop_strings must be strings that are not empty: {stop_strings!r}")
    stop_ids = _as_list(_setting(model, options, "eos_token_id"))
    if "eos_token_id" not in options:
        stop_ids = list(dict.fromkeys(stop_ids + extra_stop_ids))
    new_tokens = _setting(model, options, "max_new_tokens")
    streamer = options.pop("streamer", None)
    drafting = options.pop("lookahead", None), options.pop("assistant_model", None)
    options |= {
        "max_new_tokens": limit - length if new_tokens is None else min(new_tokens, limit - length),
        "max_length": None,
        "eos_token_id": stop_ids or None,
        "stop_strings": None,
        "cache_implementation": None,
        "num_return_sequences": 1,
        "return_dict_in_generate": False,
    }
    options.setdefault("attention_mask", torch.ones_like(ids))

    def capture(
        model: LanguageModel,
        input_ids: torch.Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> Decoding:
        prepared = logits_processor, stopping_criteria, generation_config
        speculation = Speculation.requested(model, generation_config, *drafting)
        has_own_cache = has_own_cache_class(model)
        return Decoding(
            *prepared, set(stop_ids), stop_strings, streamer, speculation, options, has_own_cache
        )

    return model.generate(ids, custom_generate=capture, **options)  # type: ignore[no-any-return]
