"""Finds and parses the calls of one syntax, in marked text."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

import regex

from .forms import SPACE, parts, pattern, trimmed
from .markers import Markers
from .table import Syntax
from .values import Schema, after_space, read_value, typed


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    end: int  # in the text


class _Form(NamedTuple):
    first_head: Any  # all before the arguments, with the opening of the calls
    later_head: Any  # the same, with the separator
    tail: Any
    raw_argument: Any


def _first_tag(head: str) -> str | None:
    """What shows that a call begins, before its name. None if plain text may begin like that."""
    if not re.match(r"<|\[\w", head):
        return None
    return re.split(r"\$|(?<=[>\]])[\s~]", head)[0]


def _value_pattern(argument: str, follows: str) -> str:
    """A line break on each side is the form's, if that has one. Other space is the value's."""
    before, _, after = argument.partition("$value")
    first, last = ("\n?" * side for side in (before.endswith("\n"), after.startswith("\n")))
    before, after = pattern(trimmed(before)), pattern(trimmed(after))
    # The next argument's groups lose their names, or they would take the place of this one's.
    following = re.sub(r"\(\?P<\w+>", "(?:", before)
    return rf"\s*{before}{first}(?P<value>.*?){last}{after}(?=\s*(?:{following}|{follows}))"


class CallParser:
    def __init__(self, syntax: Syntax, markers: Markers) -> None:
        self.syntax, self._markers, mark = syntax, markers, markers.marked
        self._forms, self._endings = [], set()
        # Patterns of how calls begin: anywhere, at a message's start, and in reasoning.
        self.tags: list[str] = []
        self.bare_heads: list[str] = []
        self.heads: list[str] = []
        separator = pattern(mark(trimmed(syntax.separator)))
        for form in syntax.calls:
            head, _, tail = map(trimmed, form.partition("$arguments"))
            first = trimmed(f"{syntax.opening}~{head}")
            if tag := _first_tag(first):
                self.tags.append(pattern(mark(tag)))
                self.heads.append(pattern(mark(first)))
            else:
                self.bare_heads.append(pattern(mark(first.rstrip(":~"))))
            sources = (
                SPACE + pattern(mark(first)),
                f"{SPACE}(?:{separator})?{SPACE}{pattern(mark(head))}",
                r"\s*" + pattern(mark(tail)),
                _value_pattern(mark(syntax.argument), pattern(mark(tail))),
            )
            self._forms.append(_Form(*(regex.compile(each, regex.DOTALL) for each in sources)))
            self._endings.add(parts(mark(tail) or "}")[-1])
        self._keyword = regex.compile(r"\s*,?\s*([\w.-]+)\s*=")
        self._quote = mark(syntax.quote)

    def may_have_ended(self, text: str, new: int) -> bool:
        """Parsing a long call again for each of its tokens would be slow."""
        return any(ending in text[-(new + len(ending) - 1) :] for ending in self._endings)

    def may_begin(self, text: str, is_first: bool, names: dict[str, Schema]) -> bool:
        for form in self._forms:
            head = (form.first_head if is_first else form.later_head).match(text, partial=True)
            if head and (head.end() == len(text) or head.groupdict().get("name") in (None, *names)):
                return True
        return False

    def parse(
        self, text: str, is_first: bool, tools: dict[str, Schema], is_last: bool
    ) -> Call | None:
        """The whole call of an offered tool with which the text begins, if there is one."""
        for form in self._forms:
            if head := (form.first_head if is_first else form.later_head).match(text):
                with suppress(ValueError, KeyError):
                    name = head.groupdict().get("name")
                    arguments, end = self._arguments(form, text, head.end(), tools.get(name, {}))
                    # An object is whole even if the reply stops before the closing tag.
                    may_be_cut = is_last and not self.syntax.argument
                    tail = form.tail.match(text, end, partial=may_be_cut)
                    if tail and (name := name or tail.groupdict()["name"]) in tools:
                        return Call(name, arguments, tail.end())
        return None

    def _arguments(
        self, form: _Form, text: str, at: int, parameters: Schema
    ) -> tuple[dict[str, Any], int]:
        arguments: Any = {}
        if self.syntax.has_raw_values:
            while found := form.raw_argument.match(text, at):
                key, value, at = found["key"].strip(), found["value"], found.end()
                is_string = found.groupdict().get("is_string") == "true"
                arguments[key] = value if is_string else typed(value, key, parameters)
        elif self.syntax.argument:
            while found := self._keyword.match(text, at):
                arguments[found[1]], at = read_value(text, found.end())
            at = after_space(text, at)
            at += text.startswith(",", at)
        else:
            arguments, at = read_value(text, at, self._quote)
            if isinstance(arguments, str):  # as OpenAI's API has them
                arguments, _ = read_value(arguments, 0)
        if not isinstance(arguments, dict):
            raise ValueError("the arguments are not an object")
        return self._spelled(arguments), at

    def _spelled(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._spelled(key): self._spelled(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._spelled, value))
        return self._markers.spelled(value) if isinstance(value, str) else value
