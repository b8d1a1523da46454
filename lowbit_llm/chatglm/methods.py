"""The original chat methods, with each generation's signature, defaults and history shape."""

import copy
from collections.abc import Iterator
from typing import Any

import torch

from ..chat.history import Message
from ..chat.methods import last_of, stream_turn
from ..generation.runner import UncachedRunner, runner_for
from ..generation.runtime import LanguageModel
from ..replies.options import prepare_decoding, split_options
from ..replies.prefix_cache import ChatCache, cache_for_prompt
from ..replies.token_stream import start_stream, stream_steps
from .dialects import ChatGLM2Dialect, ChatGLM3Dialect, clean_reply

_MAX_LENGTH = 8192


def _options(
    max_length: int, do_sample: bool, top_p: float, temperature: float, processor: Any, **rest: Any
) -> dict[str, Any]:
    sampling = {"do_sample": do_sample, "top_p": top_p, "temperature": temperature}
    options = {"max_length": max_length, "logits_processor": processor, **sampling, **rest}
    if max_length == _MAX_LENGTH and rest.get("max_new_tokens") is not None:
        del options["max_length"]  # the default gives way, as in the originals
    return options


class StreamGenerate(LanguageModel):
    def stream_generate(
        self,
        input_ids: torch.Tensor,
        generation_config: Any = None,
        logits_processor: Any = None,
        stopping_criteria: Any = None,
        prefix_allowed_tokens_fn: Any = None,
        return_past_key_values: bool = False,
        **kwargs: Any,
    ) -> Iterator[Any]:
        """Yields all ids so far, or (ids, cache), after each token of one sequence.

        With `past_key_values`, `input_ids` are the tokens that follow it, or the whole text.
        """
        old, mask = kwargs.pop("past_key_values", None), kwargs.pop("attention_mask", None)
        positions = kwargs.pop("position_ids", None)
        if input_ids.dim() != 2 or len(input_ids) != 1 or (mask is not None and not mask.all()):
            raise ValueError("stream_generate takes one sequence without padding. Use generate.")
        prompt, past = input_ids[0].tolist(), old.token_ids if isinstance(old, ChatCache) else []
        if prompt[: len(past)] != past:
            prompt = past + prompt
        if positions is not None and (positions.diff() != 1).any():
            raise ValueError("stream_generate numbers the positions itself. Remove position_ids.")
        if others := [name for name in split_options(kwargs)[1] if kwargs[name] is not None]:
            raise ValueError(f"stream_generate does not take {min(others)}. Use generate.")
        options = kwargs | {
            "generation_config": generation_config,
            "logits_processor": logits_processor,
            "stopping_criteria": stopping_criteria,
            "prefix_allowed_tokens_fn": prefix_allowed_tokens_fn,
        }
        decoding = prepare_decoding(self, torch.tensor([prompt]), options, [])
        if not decoding.is_token_by_token or decoding.stop_strings or decoding.streamer:
            raise ValueError(
                "stream_generate has no beams, stop_strings or streamer. Use generate."
            )
        cache, hidden = cache_for_prompt(self, prompt, old), len(prompt) - input_ids.shape[1]
        runner = runner_for(self, cache) if decoding.config.use_cache else UncachedRunner(self)
        for step in stream_steps(start_stream(self, runner, prompt, cache, decoding), decoding):
            ids = step.ids[:, hidden:]
            yield (ids, cache) if return_past_key_values else ids


class ChatGLM2Methods(StreamGenerate):
    """History is a list of (query, response) pairs."""

    chat_dialect = ChatGLM2Dialect

    def chat(
        self,
        tokenizer: Any,
        query: str,
        history: Any = None,
        max_length: int = _MAX_LENGTH,
        num_beams: int = 1,
        do_sample: bool = True,
        top_p: float = 0.8,
        temperature: float = 0.8,
        logits_processor: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        kwargs["num_beams"] = num_beams
        options = _options(max_length, do_sample, top_p, temperature, logits_processor, **kwargs)
        return last_of(stream_turn(self, tokenizer, query, history, options))

    def stream_chat(
        self,
        tokenizer: Any,
        query: str,
        history: Any = None,
        past_key_values: Any = None,
        max_length: int = _MAX_LENGTH,
        do_sample: bool = True,
        top_p: float = 0.8,
        temperature: float = 0.8,
        logits_processor: Any = None,
        return_past_key_values: bool = False,
        **kwargs: Any,
    ) -> Iterator[tuple[Any, ...]]:
        options = _options(max_length, do_sample, top_p, temperature, logits_processor, **kwargs)
        return stream_turn(
            self,
            tokenizer,
            query,
            history,
            options,
            cache=past_key_values,
            with_cache=return_past_key_values,
        )

    def process_response(self, response: str) -> str:
        return clean_reply(response)

    def build_inputs(self, tokenizer: Any, query: str, history: Any = None) -> Any:
        return tokenizer([tokenizer.build_prompt(query, history)], return_tensors="pt")

    def build_stream_inputs(self, tokenizer: Any, query: str, history: Any = None) -> Any:
        """Only the new round, to follow a cache of the history."""
        if not history:
            return self.build_inputs(tokenizer, query)
        text = f"\n\n[Round {len(history) + 1}]\n\n问：{query}\n\n答："
        ids = tokenizer.encode(text, add_special_tokens=False)[1:]  # without the leading space
        return tokenizer.pad({"input_ids": [ids]}, return_tensors="pt")


class ChatGLM3Methods(StreamGenerate):
    """History is a list of messages. GLM-4 has the same methods."""

    chat_dialect = ChatGLM3Dialect

    def chat(
        self,
        tokenizer: Any,
        query: str,
        history: Any = None,
        role: str = "user",
        max_length: int = _MAX_LENGTH,
        num_beams: int = 1,
        do_sample: bool = True,
        top_p: float = 0.8,
        temperature: float = 0.8,
        logits_processor: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        kwargs["num_beams"] = num_beams
        options = _options(max_length, do_sample, top_p, temperature, logits_processor, **kwargs)
        return last_of(
            stream_turn(self, tokenizer, query, history, options, role=role, as_messages=True)
        )

    def stream_chat(
        self,
        tokenizer: Any,
        query: str,
        history: Any = None,
        role: str = "user",
        past_key_values: Any = None,
        max_length: int = _MAX_LENGTH,
        do_sample: bool = True,
        top_p: float = 0.8,
        temperature: float = 0.8,
        logits_processor: Any = None,
        return_past_key_values: bool = False,
        **kwargs: Any,
    ) -> Iterator[tuple[Any, ...]]:
        return stream_turn(
            self,
            tokenizer,
            query,
            history,
            _options(max_length, do_sample, top_p, temperature, logits_processor, **kwargs),
            role=role,
            cache=past_key_values,
            with_cache=return_past_key_values,
            as_messages=True,
        )

    def process_response(self, output: str, history: list[Message]) -> tuple[Any, list[Message]]:
        response, added = self.chat_dialect.read_reply(output, history)
        return response, copy.deepcopy(history) + added
