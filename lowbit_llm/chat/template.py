"""What a chat template reads and writes. Templates drop what they do not know, without a word."""

import re
from functools import lru_cache
from typing import Any

import jinja2
import jinja2.meta

from .history import Message, image_parts, text_parts, with_parts, with_plain_text

# Among a turn's variables: the reply goes on from the last message, which is the assistant's.
CONTINUES = "continuing a message"
_MARK = "Probe7text"
_QUESTION = "Hello"
# transformers' own tag, which only marks the assistant's text.
_GENERATION_TAG = re.compile(r"{%[-+]?\s*(end)?generation\s*[-+]?%}")


@lru_cache(maxsize=16)
def _variables(source: str) -> set[str]:
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    return jinja2.meta.find_undeclared_variables(environment.parse(_GENERATION_TAG.sub("", source)))


class Template:
    """A tokenizer's chat template, with the variables that a turn gives it."""

    def __init__(self, tokenizer: Any, arguments: dict[str, Any]) -> None:
        self._tokenizer, self._arguments = tokenizer, dict(arguments)
        continues = self._arguments.pop(CONTINUES, False)
        self._ending = {"continue_final_message" if continues else "add_generation_prompt": True}

    def unused_arguments(self) -> set[str]:
        """Those that are no variable of the template, or of any of a tokenizer's named ones."""
        names = self._arguments.keys() - {"chat_template"}
        chosen, own = self._arguments.get("chat_template"), self._tokenizer.chat_template
        named = own if isinstance(own, dict) else {"default": own}
        for source in [named.get(chosen, chosen)] if chosen else named.values():
            names = names and names - _variables(source)
        return names

    def render(self, messages: list[Message], **options: Any) -> str:
        apply = self._tokenizer.apply_chat_template
        return str(apply(messages, tokenize=False, **options, **self._arguments))

    def prompt(self, messages: list[Message], **options: Any) -> Any:
        """The text that the reply follows, or what `options` ask of `apply_chat_template`."""
        options = {"tokenize": False} | self._ending | options
        return self._tokenizer.apply_chat_template(messages, **options, **self._arguments)

    def _after_mark(self, *contents: Any) -> str | None:
        """What follows the mark in a dialogue of these contents. None if the mark is not shown."""
        roles = "user", "assistant"
        messages = [{"role": roles[i % 2], "content": each} for i, each in enumerate(contents)]
        try:
            text = self.render(messages)
        except (jinja2.TemplateError, TypeError, ValueError):
            return None
        # A template that prints a list as Python does has not understood it.
        _, mark, rest = text.rpartition(_MARK)
        return rest if mark and not rest.startswith(("'}]", '"}]')) else None

    def _takes_strings(self) -> bool:
        """Templates for vision models may take only lists of parts."""
        return self._after_mark(_MARK) is not None or self._after_mark(text_parts(_MARK)) is None

    def in_its_form(self, messages: list[Message]) -> list[Message]:
        """With each content as a string or as text parts, whichever the template shows."""
        if not self._takes_strings():
            return [with_parts(message) for message in messages]
        if all(not isinstance(message.get("content"), list) for message in messages):
            return messages
        if any(image_parts(messages)) or self._after_mark(text_parts("", _MARK)) is not None:
            return messages
        return [with_plain_text(message) for message in messages]

    def end_of_turn(self) -> int | None:
        """The added token that closes the assistant's turn, if the template has one."""
        form: Any = str if self._takes_strings() else text_parts
        rest = self._after_mark(form(_QUESTION), form(_MARK)) or ""
        if not rest.strip():  # then the next speaker's marker ends the turn
            rest = self._after_mark(form(_QUESTION), form(_MARK), form(_QUESTION)) or ""
        rest, tokens = rest.lstrip(), self._tokenizer.added_tokens_decoder
        found = [number for number, token in tokens.items() if rest.startswith(token.content)]
        if not found:
            return None
        number = max(found, key=lambda number: len(tokens[number].content))
        # An ordinary tag just before the tokenizer's end token, such as </answer>, is text.
        rest = rest.removeprefix(tokens[number].content).lstrip()
        is_text = not tokens[number].special and rest.startswith(str(self._tokenizer.eos_token))
        return None if is_text else int(number)
