"""One reply in the making: its tokens, its sampling and its text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ..generation.images import NO_IMAGES, PromptImages
from ..generation.runtime import LanguageModel
from ..generation.speculation import SpeculationStats
from ..models.vision_wrappers import vision_wrapper_of
from ..replies.options import Decoding, WindowFullError, prepare_decoding
from ..replies.text_stream import TextStream
from ..replies.token_stream import PrefillProgress


@dataclass
class Completion:
    prompt_tokens: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # with the token that ended the text
    finish_reason: str | None = None  # "stop", "tool_calls", "length", "cancelled" or "error"
    cached_tokens: int = 0  # of the prompt
    speculation: SpeculationStats = field(default_factory=SpeculationStats)
    error: str | None = None  # what went wrong, if the reason is "error"
    reasoning_content: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


class Listener:
    """Called on the scheduler's thread."""

    def on_progress(self, job: "Job", progress: PrefillProgress) -> None: ...

    def on_prompt_logits(self, job: "Job", tokens: list[int], logits: torch.Tensor) -> None:
        """The prompt's next tokens, from its second on, and the logits that predict each."""

    def on_token(self, job: "Job", logits: torch.Tensor) -> None:
        """The token is the last of the completion, whose text may have grown."""

    def on_end(self, job: "Job") -> None: ...


def decode_continuation(tokenizer: Any) -> Callable[[list[int]], str]:
    """Some tokenizers drop a text's first space, which a continuation needs."""
    decode = partial(tokenizer.decode, skip_special_tokens=True)
    before = tokenizer.encode("a", add_special_tokens=False)
    length = len(decode(before))
    return lambda ids: str(decode(before + ids))[length:]


def window_full(tokens: int | str, limit: int) -> WindowFullError:
    """Clients look for these words to tell it from other errors, and some read the numbers."""
    return WindowFullError(
        f"The prompt is too long: {tokens} tokens > {limit - 1} maximum. This model's maximum "
        f"context length is {limit} tokens, for prompt and reply together. Shorten it."
    )


def check_prompt(model: LanguageModel, prompt: list[int], limit: int) -> None:
    """`limit` counts prompt and reply."""
    if not prompt:
        raise ValueError("The prompt is empty. Give some text.")
    if len(prompt) >= limit:
        raise window_full(len(prompt), limit)
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    wrapper = vision_wrapper_of(model)
    looked_up = set(prompt).difference(wrapper.replaced_ids(model.config) if wrapper else ())
    if not all(0 <= token < vocabulary for token in looked_up):
        raise ValueError(
            f"Token ids must be from 0 to {vocabulary - 1}. Use the model's tokenizer."
        )


def plan_reply(
    model: LanguageModel,
    prompt: list[int],
    options: dict[str, Any],
    stop_ids: list[int],
    limit: int,
) -> Decoding:
    """Checks a request. `options` are those of `generate`; `limit` counts prompt and reply."""
    check_prompt(model, prompt, limit)
    # Training leaves use_cache=False in a checkpoint's config, where it is nobody's wish.
    cached = options | {"use_cache": True}
    decoding = prepare_decoding(model, torch.tensor([prompt]), cached, stop_ids, limit)
    if not decoding.is_token_by_token or decoding.streamer or options.get("use_cache") is False:
        raise ValueError("Beams, a streamer and use_cache=False need model.generate.")
    return decoding


class Job:
    scores_prompt = False  # whether its listener gets the logits of the whole prompt
    only_reads = False  # whether it ends before its first token

    def __init__(
        self,
        prompt: list[int],
        decoding: Decoding,
        seed: int,
        listener: Listener,
        decode: Callable[[list[int]], str],
        held_back: Sequence[str] = (),
        images: PromptImages = NO_IMAGES,
    ) -> None:
        self.tokens, self.decoding, self.listener = list(prompt), decoding, listener
        self.images, self.completion = images, Completion(len(prompt))
        self.error: Exception | None = None
        self.is_cancelled = False  # any thread may set it
        self._scored = 1  # tokens of the prompt
        generator = torch.Generator().manual_seed(seed)
        self._chooser = decoding.chooser(torch.tensor([prompt]), generator)
        self._text = TextStream(decode, decoding.stop_strings, held_back)

    @property
    def has_ended(self) -> bool:
        return self.completion.finish_reason is not None

    @property
    def needs_prompt_logits(self) -> bool:
        return self.scores_prompt and self._scored < self.completion.prompt_tokens

    def score(self, start: int, logits: torch.Tensor) -> None:
        """Takes the logits of the prompt's tokens from `start` on. It may have seen some before."""
        end = min(start + 1 + len(logits), self.completion.prompt_tokens)
        if end > self._scored:
            rows = logits[self._scored - 1 - start : end - 1 - start]
            self.listener.on_prompt_logits(self, self.tokens[self._scored : end], rows)
            self._scored = end

    def choose(self, logits: torch.Tensor) -> int:
        """Takes the next token, by logits [1, vocabulary]."""
        step = self._chooser.step(logits.clone())  # a processor may work in place
        token, completion = int(step.tokens), self.completion
        self.tokens.append(token)
        completion.token_ids.append(token)
        if token not in self.decoding.stop_ids:
            self._text.push(token)
        stopped = token in self.decoding.stop_ids or self._text.has_stopped
        ended = stopped or step.finished
        completion.text = self._text.final() if ended else self._text.visible()
        self.listener.on_token(self, logits[0])
        if ended:
            at_limit = len(self.tokens) >= self.decoding.config.max_length
            self.end("length" if at_limit and not stopped else "stop")
        return token

    def end(self, reason: str, error: Exception | None = None) -> None:
        if not self.has_ended:
            self.completion.finish_reason, self.error = reason, error
            self.completion.error = None if error is None else str(error)
            self.listener.on_end(self)
