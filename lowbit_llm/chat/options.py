"""A turn's keyword arguments: those for `generate`, checked by it, and those for the template."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import GenerationMode

from ..generation.loop import Chooser
from ..generation.speculation import Speculation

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


class WindowFullError(ValueError):
    """The prompt leaves no room for a reply."""


def split_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """For `generate`, and for the chat template."""
    names = _GENERATE_PARAMETERS | vars(GenerationConfig()).keys()
    for_generate = {name: value for name, value in options.items() if name in names}
    return for_generate, {name: options[name] for name in options.keys() - names}


def _setting(model: Any, options: dict[str, Any], name: str) -> Any:
    """As `generate` resolves it: an argument, then a passed config, then the model's."""
    configs = options.get("generation_config"), model.generation_config
    values = options.get(name), *(getattr(config, name, None) for config in configs)
    return next((value for value in values if value is not None), None)


def token_limit(model: Any, options: dict[str, Any]) -> int:
    """The most tokens that prompt and reply may have together."""
    config = model.config.get_text_config(decoder=True)
    window = getattr(config, "max_position_embeddings", None) or _DEFAULT_WINDOW
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "dynamic":
        window *= rope["factor"]
    elif rope.get("rope_type") == "yarn":
        original = rope.get("original_max_position_embeddings") or window
        window = max(window, original * (rope.get("factor") or 1))
    max_length = options.get("max_length") or getattr(
        options.get("generation_config"), "max_length", None
    )
    if max_length and _setting(model, options, "max_new_tokens") is None:
        window = min(window, max_length)
    return int(window)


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

    @property
    def is_token_by_token(self) -> bool:
        modes = GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE
        return self.config.get_generation_mode() in (*modes, GenerationMode.ASSISTED_GENERATION)

    def chooser(self, ids: torch.Tensor, generator: torch.Generator | None = None) -> Chooser:
        return Chooser(ids, self.processors, self.criteria, self.config, generator)


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def prepare_decoding(
    model: Any,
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
    for name in ("num_return_sequences", "cache_implementation", "return_dict_in_generate"):
        if options.get(name) not in (None, False, 1):
            raise ValueError(f"{name} does not apply to a chat. Use model.generate for it.")
    stop_strings = _as_list(_setting(model, options, "stop_strings"))
    if not all(isinstance(string, str) and string for string in stop_strings):
        raise ValueError(f"stop_strings must be strings that are not empty: {stop_strings!r}")
    stop_ids = _as_list(_setting(model, options, "eos_token_id"))
    if "eos_token_id" not in options:
        stop_ids = list(dict.fromkeys(stop_ids + extra_stop_ids))
    new_tokens = _setting(model, options, "max_new_tokens")
    streamer = options.pop("streamer", None)
    drafting = options.pop("lookahead", None), options.pop("assistant_model", None)
    if not _setting(model, options, "do_sample"):
        # transformers would log that greedy decoding has no use for them.
        options.pop("temperature", None), options.pop("top_p", None)
    options |= {
        "max_new_tokens": limit - length if new_tokens is None else min(new_tokens, limit - length),
        "max_length": None,
        "eos_token_id": stop_ids or None,
        "stop_strings": None,
        "cache_implementation": None,
    }
    options.setdefault("attention_mask", torch.ones_like(ids))

    def capture(
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> Decoding:
        prepared = logits_processor, stopping_criteria, generation_config
        speculation = Speculation.requested(generation_config, *drafting)
        return Decoding(*prepared, set(stop_ids), stop_strings, streamer, speculation, options)

    return model.generate(ids, custom_generate=capture, **options)  # type: ignore[no-any-return]
