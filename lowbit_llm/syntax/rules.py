"""Writes grammars in llguidance's dialect of Lark."""

import json
from typing import Any

from .forms import is_gap, parts
from .markers import Markers
from .values import Schema

ANY_TEXT = "/(?s:.*)/"
# Small models never stop writing white space where it is free.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
GAP = r"/ |\n{1,2} {0,4}/?"
# Each token of a constant costs time by the constant's whole length, in which no reply grows.
LONGEST_STRING = 32_000


class SchemaError(ValueError):
    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


def problem_of(matcher: Any) -> str:
    """Of one of llguidance's matchers that has failed."""
    return str(matcher.get_error()).partition("\n")[0][:300]


def longest_string(value: Any) -> int:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return max(map(longest_string, value), default=0)
    return len(value) if isinstance(value, str) else 0


def json_rule(schema: Schema) -> str:
    """Each schema is its own document, so its references hold."""
    if longest_string(schema) > LONGEST_STRING:
        raise SchemaError(f"A string in a schema may have {LONGEST_STRING} characters at most.")
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT})}"


class Rules:
    """Its methods give expressions, which may refer to the rules that it has collected."""

    def __init__(self, markers: Markers, prefix: str) -> None:
        self._markers, self._prefix = markers, prefix
        self._lines: list[str] = []
        self._named: dict[str, str] = {}
        self._count = 0

    def __str__(self) -> str:
        return "".join(self._lines)

    def new_name(self) -> str:
        self._count += 1
        return f"{self._prefix}_{self._count}"

    def define(self, name: str, *alternatives: str) -> None:
        self._lines.append(f"{name}: " + "\n  | ".join(alternatives) + "\n")

    def rule(self, *alternatives: str, options: str = "") -> str:
        if (key := repr((options, alternatives))) not in self._named:
            self._named[key] = self.new_name()
            self.define(self._named[key] + options, *alternatives)
        return self._named[key]

    def terminal(self, expression: str) -> str:
        """One lexeme, in which `&` and `~` may be used."""
        if expression not in self._named:
            self._named[expression] = self.new_name().upper()
            self.define(self._named[expression], expression)
        return self._named[expression]

    def form(self, form: str, **expressions: str) -> str:
        """With an expression for each of its placeholders."""
        expressions = {"id": "/[A-Za-z0-9_]{1,32}/"} | expressions
        written = []
        for part in parts(self._markers.marked(form)):
            if is_gap(part):
                written.append(GAP)
            elif part[0] == "$" and part[1:] in expressions:
                written.append(expressions[part[1:]])
            else:
                written.append(self._marked(part))
        return " ".join(written) or '""'

    def _marked(self, text: str) -> str:
        runs = self._markers.runs(text)
        return " ".join(f"<[{run}]>" if isinstance(run, int) else json.dumps(run) for run in runs)

    def text_before(self, closing: str, text: str = ANY_TEXT) -> str:
        """A `text`, which is the expression of a terminal, and the marker that ends it."""
        closing = self._markers.marked(closing)
        first, *others = self._markers.runs(closing)
        if isinstance(first, int):
            return f"{self.terminal(text)} {self._marked(closing)}"
        ending, rest = json.dumps(first), self._marked(closing[len(first) :])
        if others:
            return f"{self.terminal(f'({text}) {ending}')} {rest}"
        if text == ANY_TEXT:
            return self.rule(f"{text} {ending}", options="[lazy]")
        return self.terminal(f"(({text}) & ~({ANY_TEXT} {ending} {ANY_TEXT})) {ending}")
