"""How a model's conversations are written as tokens, and how its replies are read."""

import re
import uuid
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from ..generation.images import NO_IMAGES, PromptImages
from ..generation.runtime import LanguageModel
from ..replies.fingerprint import Fingerprint
from ..syntax.markers import Markers
from ..syntax.reader import ReplyFormat
from .history import TEXT_ONLY, Message, is_empty, require_known_parts
from .template import Template
from .tool_template import REASONING_KEYS, ToolTemplate

# Every format shows the first two, and most have no need to link a result to its call.
_UNCHECKED = {
    ("user", "content"),
    ("assistant", "content"),
    ("tool", "tool_call_id"),
    ("tool", "name"),
    # Templates leave out earlier reasoning on purpose.
    *(("assistant", key) for key in REASONING_KEYS),
}
_MOST_CHECKS = 16
# Put into a token's text where a message spells it. The two sides are tokenized apart.
SEAM = uuid.uuid4().hex


def with_seams(value: Any, tokens: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return tokens.sub(lambda found: found[0][0] + SEAM + found[0][1:], value)
    if isinstance(value, dict):
        return {key: with_seams(each, tokens) for key, each in value.items()}
    return [with_seams(each, tokens) for each in value] if isinstance(value, list) else value


def _dropped_fields(
    messages: list[Message], prompt_of: Callable[[list[Message]], object]
) -> list[tuple[str, str]]:
    """Each (role, key) without which the prompt is the same."""
    given = {
        (message["role"], key)
        for message in messages
        for key, value in message.items()
        if key != "role" and not is_empty(value)
    }
    fields = sorted(given - _UNCHECKED, key=str)
    whole = prompt_of(messages) if fields else None
    dropped: list[tuple[str, str]] = []
    # Each check writes the whole prompt, so very many fields are checked in groups.
    for first in range(min(len(fields), _MOST_CHECKS)):
        group = set(fields[first::_MOST_CHECKS])
        without = [
            {"content": ""} | {k: v for k, v in each.items() if (each["role"], k) not in group}
            for each in messages
        ]
        with suppress(TemplateError, TypeError, ValueError):  # the format needs it, then
            if prompt_of(without) == whole:
                dropped += group
    return dropped


class Dialect:
    """By the tokenizer's chat template. ChatGLM's generations have subclasses."""

    # Strings that `read_reply` rewrites, so that a stream must not show a part of one.
    held_back: tuple[str, ...] = ()
    default_options: dict[str, Any] = {}
    why_no_images: str | None = TEXT_ONLY

    def __init__(self, tokenizer: Any) -> None:
        if not callable(getattr(tokenizer, "decode", None)):
            raise TypeError(f"Expected a tokenizer, not {type(tokenizer).__name__}.")
        self.tokenizer = tokenizer
        self._end_of_turn: dict[str | None, int | None] = {}  # by the template that was passed
        self._formats: dict[str | None, tuple[ToolTemplate, ReplyFormat]] = {}  # likewise

    def reply_format(self, arguments: dict[str, Any]) -> tuple[ToolTemplate, ReplyFormat]:
        if (source := arguments.get("chat_template")) not in self._formats:
            template = ToolTemplate(self.tokenizer, source)
            markers = Markers(self.tokenizer, template.syntax.forms, self.plain_text)
            self._formats[source] = template, ReplyFormat(template.syntax, markers)
        return self._formats[source]

    def with_spelled_tokens(self, messages: list[Message], markers: Markers) -> list[Message]:
        """What users and tools write stays text, even if it is the name of a marker."""
        if not self.tokenizer.is_fast or getattr(self.tokenizer, "sanitize_control_tokens", False):
            return messages
        return [
            each | {"content": with_seams(each["content"], markers.reserved)}
            if each["role"] in ("user", "tool") and "content" in each
            else each
            for each in messages
        ]

    def read_images(self, messages: list[Message]) -> None:
        """Puts pictures in place of paths and URLs. It comes before `prompt_ids`."""

    def encode_images(
        self, messages: list[Message], prompt: list[int], identity: Fingerprint
    ) -> tuple[PromptImages, int]:
        """The images in the messages' `prompt`, and how many of them the model had not seen."""
        return NO_IMAGES, 0

    def prompt_ids(self, messages: list[Message], arguments: dict[str, Any]) -> list[int]:
        """`arguments` are the options that are not for `generate`."""
        require_known_parts(messages, self.why_no_images)
        messages = self._in_own_form(messages, arguments)
        ids = self._encode(messages, arguments)
        for role, key in _dropped_fields(messages, lambda each: self._prompt(each, arguments)):
            warnings.warn(
                f"This model's chat format leaves out {key!r} of the messages with the role "
                f"{role!r}. If the model should see it, put it into a user's message.",
                stacklevel=2,
            )
        return ids

    def _prompt(self, messages: list[Message], arguments: dict[str, Any]) -> object:
        """The prompt in its cheapest form, for comparing."""
        return Template(self.tokenizer, arguments).prompt(messages)

    def _in_own_form(self, messages: list[Message], arguments: dict[str, Any]) -> list[Message]:
        return Template(self.tokenizer, arguments).in_its_form(messages)

    def _encode(self, messages: list[Message], arguments: dict[str, Any]) -> list[int]:
        if not (arguments.get("chat_template") or self.tokenizer.chat_template):
            raise ValueError(
                "This tokenizer has no chat template. Use the model's instruction-tuned version, "
                "or pass a Jinja template as chat_template=."
            )
        try:
            if unused := Template(self.tokenizer, arguments).unused_arguments():
                raise TypeError(
                    f"{min(unused)} is neither a generation option nor used by this model's chat "
                    "template."
                )
            return self._tokenize(messages, arguments)
        except TemplateError as error:
            raise ValueError(f"The model's chat template refused this history: {error}") from None

    def _tokenize(self, messages: list[Message], arguments: dict[str, Any]) -> list[int]:
        if SEAM in str([message.get("content") for message in messages]):
            text = Template(self.tokenizer, arguments).prompt(messages)
            parts = self.tokenizer(text.split(SEAM), add_special_tokens=False, verbose=False)
            return [token for ids in parts["input_ids"] for token in ids]
        encoded = Template(self.tokenizer, arguments).prompt(
            messages,
            tokenize=True,
            return_dict=True,
            tokenizer_kwargs={"verbose": False},  # the length is checked against the window
        )
        return list(encoded["input_ids"])

    def text_stop_ids(self) -> list[int]:
        """Tokens that end any text, besides those of the model's generation config."""
        return [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]

    def stop_ids(self, arguments: dict[str, Any] | None = None) -> list[int]:
        """Those, and the token with which the template ends a turn. Many configs forget it."""
        arguments = arguments or {}
        source = arguments.get("chat_template")
        if source not in self._end_of_turn:
            self._end_of_turn[source] = Template(self.tokenizer, arguments).end_of_turn()
        ids = [*self.text_stop_ids(), self._end_of_turn[source]]
        return [number for number in dict.fromkeys(ids) if number is not None]

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))

    def plain_text(self, ids: list[int]) -> str:
        """A reply for callers that do not read this model's own tool calls."""
        return self.decode(ids)

    def read_reply(self, text: str, messages: list[Message]) -> tuple[Any, list[Message]]:
        """The response to return, and the messages that it adds to `messages`."""
        return text, [{"role": "assistant", "content": text}]


def dialect_of(model: LanguageModel, tokenizer: Any) -> Dialect:
    return getattr(model, "chat_dialect", Dialect)(tokenizer)  # type: ignore[no-any-return]
