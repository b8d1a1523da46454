"""One turn: from messages to a stream of ever longer replies."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..generation.runner import UncachedRunner, runner_for
from ..generation.runtime import LanguageModel
from ..generation.speculation import SpeculationStats
from ..replies.fingerprint import fingerprint
from ..replies.options import prepare_decoding, split_options
from ..replies.prefix_cache import cache_for_prompt
from ..replies.text_stream import TextStream
from ..replies.token_stream import PrefillProgress, start_stream, stream_steps
from ..syntax.reader import Delta, add_deltas
from .dialect import Dialect
from .history import Message
from .reply_plan import ReplyPlan


@dataclass
class TurnStats:
    prompt_tokens: int
    reused_tokens: int
    reuse_note: str | None = None
    new_tokens: int = 0
    first_token_seconds: float = 0.0
    decode_seconds: float = 0.0
    # "stop", "tool_calls", "length", or "interrupted" for as long as the reply is unfinished.
    finish_reason: str = "interrupted"
    speculation: SpeculationStats = field(default_factory=SpeculationStats)
    encoded_images: int = 0  # those that went through the vision tower for this turn

    @property
    def tokens_per_second(self) -> float:
        return (self.new_tokens - 1) / self.decode_seconds if self.decode_seconds else 0.0

    def __str__(self) -> str:
        per_pass, images = self.speculation.acceptance_length, self.encoded_images
        return (
            f"{self.prompt_tokens} prompt tokens ({self.reused_tokens} reused"
            + (f": {self.reuse_note}" if self.reuse_note else "")
            + "), "
            + (f"{images} image{'s' * (images > 1)} encoded, " if images else "")
            + f"first token in {self.first_token_seconds:.2f} s, "
            f"{self.new_tokens} new at {self.tokens_per_second:.1f}/s"
            + (f" and {per_pass:.2f} per pass" if per_pass > 1 else "")
            + (
                ""
                if self.finish_reason in ("stop", "tool_calls")
                else f", cut short ({self.finish_reason})"
            )
        )


class Reply(NamedTuple):
    response: Any  # the text or, from ChatGLM3 and GLM-4, a tool call
    messages: list[Message]  # what it adds to the history
    deltas: Sequence[Delta] = ()  # what is new in it, if the reply is separated into its parts


class _Separator:
    """Makes a message from the marked text so far."""

    def __init__(self, plan: ReplyPlan, prompt: list[int]) -> None:
        self.reader, self._read = plan.reader(prompt), 0
        self._message: Message = {"role": "assistant", "content": ""}

    def reply(self, text: str, is_last: bool) -> Reply:
        deltas = self.reader.read(text[self._read :], is_last)
        self._read, self._message = len(text), add_deltas(self._message, deltas)
        return Reply(self._message["content"], [self._message], deltas)


class Turn:
    """Checks everything when it is made. Iterate once, for the reply each time that it changes."""

    def __init__(
        self,
        model: LanguageModel,
        dialect: Dialect,
        messages: list[Message],
        old_cache: object,
        options: dict[str, Any],
        on_progress: Callable[[PrefillProgress], None] | None = None,
        owns_cache: bool = False,
        plan: ReplyPlan | None = None,
        seed: int | None = None,
    ) -> None:
        self._started = time.perf_counter()
        self._model, self._dialect, self._messages = model, dialect, messages
        self._on_progress, self._plan, self._seed = on_progress, plan, seed
        for_generate, for_template = split_options(options)
        if plan is not None:
            messages, for_template = plan.for_template(messages)
        self._prompt = dialect.prompt_ids(messages, for_template)
        if not self._prompt:
            raise ValueError("The chat template gave an empty prompt. Ask something.")
        if model.config.is_encoder_decoder:
            raise ValueError("Chats need a decoder-only model. Use model.generate with this one.")
        ids = torch.tensor([self._prompt])
        stop_ids = dialect.stop_ids(for_template) if plan is None else plan.stop_ids
        if plan is not None:
            for_generate = plan.steered(for_generate, self._prompt)
        self.decoding = prepare_decoding(model, ids, for_generate, stop_ids)
        usable = self.decoding.config.use_cache and self.decoding.is_token_by_token
        old_cache = old_cache if usable else None
        identity = fingerprint(model)
        images, encoded = dialect.encode_images(messages, self._prompt, identity)
        self.cache = cache_for_prompt(model, self._prompt, old_cache, identity, owns_cache, images)
        self.stats = TurnStats(len(self._prompt), self.cache.reused_tokens, self.cache.reuse_note)
        self.stats.encoded_images = encoded
        runner = runner_for(model, self.cache) if usable else UncachedRunner(model)
        self._stream = start_stream(model, runner, list(self._prompt), self.cache, self.decoding)
        if self._stream.speculator is not None:
            self.stats.speculation = self._stream.speculator.stats

    def _tokens(self) -> Iterator[int]:
        if self.decoding.is_token_by_token:
            generator = None if self._seed is None else torch.Generator().manual_seed(self._seed)
            steps = stream_steps(self._stream, self.decoding, self._on_progress, generator)
            return (int(step.tokens) for step in steps)
        # Beam search knows its first token only when it knows its last.
        report, total = self._on_progress or (lambda _: None), len(self._prompt)
        report(PrefillProgress(total, 0, 0))
        options = self.decoding.generate_options
        options = options | self.cache.images.forward_inputs(self._model, range(total))
        with torch.random.fork_rng([], enabled=self._seed is not None):
            if self._seed is not None:
                torch.default_generator.manual_seed(self._seed)
            ids = self._model.generate(torch.tensor([self._prompt]), **options)
        report(PrefillProgress(total, 0, total))
        return iter(ids[0, total:].tolist())

    def _timed_tokens(self) -> Iterator[int]:
        """Time that the caller spends between tokens is not counted."""
        stats, streamer, resumed = self.stats, self.decoding.streamer, self._started
        if streamer is not None:
            streamer.put(torch.tensor([self._prompt]))
        try:
            for token in self._tokens():
                if stats.new_tokens:
                    stats.decode_seconds += time.perf_counter() - resumed
                else:
                    stats.first_token_seconds = time.perf_counter() - resumed
                stats.new_tokens += 1
                if streamer is not None:
                    streamer.put(torch.tensor([token]))
                yield token
                resumed = time.perf_counter()
        finally:
            if streamer is not None:
                streamer.end()

    def __iter__(self) -> Iterator[Reply]:
        dialect, plan, shown, stopped = self._dialect, self._plan, None, False
        separator = _Separator(plan, self._prompt) if plan and plan.is_read else None
        decode = plan.decode if plan and plan.is_read else dialect.decode

        def reply_of(text: str, is_last: bool) -> Reply:
            if separator is not None:
                return separator.reply(text, is_last)
            return Reply(*dialect.read_reply(text, self._messages))

        text = TextStream(decode, self.decoding.stop_strings, dialect.held_back)
        for token in self._timed_tokens():
            if token not in self.decoding.stop_ids:
                text.push(token)
            if stopped := token in self.decoding.stop_ids or text.has_stopped:
                break
            reply = reply_of(text.visible(), False)
            if (reply.deltas if separator else reply.response) and reply != shown:
                shown = reply
                yield reply
        reply = reply_of(text.final(), True)
        at_limit = len(self._prompt) + self.stats.new_tokens >= self.decoding.config.max_length
        reason = "length" if at_limit and not stopped else "stop"
        self.stats.finish_reason = (separator and separator.reader.finish_reason(reason)) or reason
        if reply != shown:
            yield reply
