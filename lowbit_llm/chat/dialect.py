"""How a model's conversations are written as tokens, and how its replies are read."""

import re
from typing import Any

from jinja2 import TemplateError

from .history import Message


class Dialect:
    """By the tokenizer's chat template. ChatGLM's generations have subclasses."""

    # Strings that `read_reply` rewrites, so that a stream must not show a part of one.
    held_back: tuple[str, ...] = ()
    default_options: dict[str, Any] = {}

    def __init__(self, tokenizer: Any) -> None:
        if not callable(getattr(tokenizer, "decode", None)):
            raise TypeError(f"Expected a tokenizer, not {type(tokenizer).__name__}.")
        self.tokenizer = tokenizer

    def prompt_ids(self, messages: list[Message], arguments: dict[str, Any]) -> list[int]:
        """`arguments` are the options that are not for `generate`."""
        template = arguments.get("chat_template") or self.tokenizer.chat_template
        if not template:
            raise ValueError(
                "This tokenizer has no chat template. Use the model's instruction-tuned version, "
                "or pass a Jinja template as chat_template=."
            )
        for name in arguments.keys() - {"chat_template"}:
            if not re.search(rf"\b{re.escape(name)}\b", str(template)):
                raise TypeError(
                    f"{name} is neither a generation option nor used by this model's chat template."
                )
        try:
            encoded = self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=True, **arguments
            )
        except TemplateError as error:
            raise ValueError(f"The model's chat template refused this history: {error}") from None
        return list(encoded["input_ids"])

    def stop_ids(self) -> list[int]:
        """Tokens that end a reply, besides those of the model's generation config."""
        return [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))

    def plain_text(self, ids: list[int]) -> str:
        """A reply for callers that do not read this model's own tool calls."""
        return self.decode(ids)

    def read_reply(self, text: str, messages: list[Message]) -> tuple[Any, list[Message]]:
        """The response to return, and the messages that it adds to `messages`."""
        return text, [{"role": "assistant", "content": text}]


def dialect_of(model: Any, tokenizer: Any) -> Dialect:
    return getattr(model, "chat_dialect", Dialect)(tokenizer)  # type: ignore[no-any-return]
