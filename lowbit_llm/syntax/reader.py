"""Splits a reply, as it grows, into reasoning, text and tool calls."""

import json
import uuid
from collections.abc import Iterable, Sequence
from enum import Enum
from typing import Any

import regex

from .calls import Call, CallParser
from .forms import SPACE, pattern, trimmed
from .markers import Markers
from .table import Reasoning, Syntax
from .values import Schema

Delta = dict[str, Any]  # a part of an OpenAI message


class State(Enum):
    START = "nothing of a message has been read, or only markers"
    REASONING = "reasoning"
    TEXT = "text"
    CALL = "in a call, or between the calls of a list"


def _compiled(before: str, patterns: Iterable[str]) -> Any:
    return regex.compile(f"{before}(?:{'|'.join(dict.fromkeys(patterns)) or '(?!)'})")


class ReplyFormat:
    """A syntax, prepared for one tokenizer. Its patterns are for marked text."""

    def __init__(self, syntax: Syntax, markers: Markers) -> None:
        self.syntax, self.markers, self.calls = syntax, markers, CallParser(syntax, markers)
        self.has_special_reasoning = any(
            markers.special & set(markers.marked(each.opening)) for each in syntax.reasoning
        )
        framing = list(filter(None, [*syntax.next_message, *syntax.answers, *syntax.ignored]))
        self._closings = {each: self._marker(SPACE, [each.closing]) for each in syntax.reasoning}
        self._call_in_reasoning = _compiled(SPACE, self.calls.heads)
        self.end_of_calls = self._marker(SPACE, filter(None, [trimmed(syntax.closing)]))
        # For each state, the markers that end it and what they lead to.
        self._at_start: list[tuple[Any, Any]] = [
            (self._marker(r"\A" + SPACE, framing), State.START)
        ]
        self._in_text: list[tuple[Any, Any]] = []
        for form in framing:
            if not form[0].isspace():
                self._in_text.append((self._marker("", [form]), State.START))
        for each in syntax.reasoning:
            self._at_start.append((self._marker(r"\A" + SPACE, [each.opening]), each))
            if markers.marked(each.opening)[0] in markers.special:
                self._in_text.append((self._marker("", [each.opening]), each))
        self.call_tag = _compiled(SPACE, self.calls.tags)
        self._bare_head = _compiled(r"\A" + SPACE, self.calls.bare_heads), State.CALL

    def _marker(self, before: str, forms: Iterable[str]) -> Any:
        return _compiled(before, (pattern(self.markers.marked(trimmed(form))) for form in forms))

    def exits(self, state: State | Reasoning, has_tools: bool) -> list[tuple[Any, Any]]:
        if isinstance(state, Reasoning):
            may_call = has_tools and self.syntax.call_ends_reasoning
            calls = [(self._call_in_reasoning, State.CALL)] if may_call else []
            return [(self._closings[state], State.START), *calls]
        exits = self._in_text + [(self.call_tag, State.CALL)] * has_tools
        if state is State.START:
            return self._at_start + exits + [self._bare_head] * has_tools
        return exits

    def open_reasoning(self, ending: str, continued: str) -> Reasoning | None:
        """The reasoning that a prompt leaves open, by the marked text of its last tokens.

        `continued` is the start of the reply, if the prompt ends with that.
        """
        for each in self.syntax.reasoning:
            opening = self.markers.marked(trimmed(each.opening))
            is_continued = continued.rfind(each.opening) > continued.rfind(each.closing)
            if is_continued or ending.rstrip().endswith(opening):
                return each
        return None


class Reader:
    """For a plain completion."""

    calls = 0
    has_stopped = False
    stop_string: str | None = None

    @property
    def reasoning(self) -> Reasoning | None:
        """The kind that is open."""
        return None

    def read(self, text: str, is_last: bool) -> list[Delta]:
        return [{"content": text}] if text else []

    def finish_reason(self, reason: str | None) -> str | None:
        """From that of the tokens."""
        if reason == "stop" or (reason == "length" and self.has_stopped):
            return "tool_calls" if self.calls else "stop"
        return reason


class MessageReader(Reader):
    """It takes marked text. What is not a whole call of an offered tool comes as text."""

    def __init__(
        self,
        format: ReplyFormat,
        tools: dict[str, Schema],
        reasoning: Reasoning | None = None,
        stops: Sequence[str] = (),
        is_single: bool = False,
    ) -> None:
        """`reasoning` is open already. `stops` end the text, and with `is_single` a call does."""
        self._format, self._tools, self._is_single = format, tools, is_single
        self._stops = _compiled("", map(regex.escape, sorted(stops, key=len))) if stops else None
        self._state: State | Reasoning = reasoning or State.START
        self.held = ""  # the unfinished call, or what may be the start of a marker
        self._maybe_stop = ""
        self._skips_space = reasoning is not None
        self._is_first_call = True
        self._deltas: list[Delta] = []

    @property
    def state(self) -> State:
        return State.REASONING if isinstance(self._state, Reasoning) else self._state

    @property
    def reasoning(self) -> Reasoning | None:
        return self._state if isinstance(self._state, Reasoning) else None

    def read(self, text: str, is_last: bool) -> list[Delta]:
        self.held += text
        new, goes_on = len(text), True
        while goes_on and not self.has_stopped:
            is_call = self._state is State.CALL
            goes_on = self._read_call(new, is_last) if is_call else self._read_text(is_last)
            new = len(self.held)
        if is_last:
            self._show_text("", is_last=True)
        deltas, self._deltas = self._deltas, []
        return deltas

    def _read_text(self, is_last: bool) -> bool:
        """Up to the next marker. Returns whether there was a whole one."""
        if self._skips_space:
            self.held = self.held.lstrip()
        found: list[tuple[int, bool, int, Any, Any]] = [
            (match.start(), not match.partial, index, match, following)
            for index, (marker, following) in enumerate(
                self._format.exits(self._state, bool(self._tools))
            )
            if (match := marker.search(self.held, partial=not is_last))
        ]
        # Of two that start together, the unfinished one may still be the right one.
        found = found or [(len(self.held), False, 0, None, None)]
        start, is_whole, _, match, following = min(found)
        self._show(self.held[:start])
        if not is_whole:
            self.held = self.held[start:]
            return False
        is_call = following is State.CALL
        if is_call:
            self._show_text("", is_last=True)
        self.held = self.held[start if is_call else match.end() :]
        self._skips_space |= self.reasoning is not None or isinstance(following, Reasoning)
        self._state, self._is_first_call = following, True
        return True

    def _read_call(self, new: int, is_last: bool) -> bool:
        """Returns whether a call, or the calls, ended."""
        parser, is_first = self._format.calls, self._is_first_call
        closing = None if is_first else self._format.end_of_calls.match(self.held, partial=True)
        if closing and (is_last or not closing.partial):
            self.held, self._state = self.held[closing.end() :], State.START
            return True
        may_be_whole = is_last or (new and parser.may_have_ended(self.held, new))
        if may_be_whole and (call := parser.parse(self.held, is_first, self._tools, is_last)):
            self._add(call)
            return True
        if not is_last and (closing or parser.may_begin(self.held, is_first, self._tools)):
            return False
        if is_first and (tag := self._format.call_tag.match(self.held)):
            self.held = self.held[tag.end() :]
        self._state = State.TEXT
        return True

    def _add(self, call: Call) -> None:
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        whole = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
        self._deltas.append({"tool_calls": [{"index": self.calls, **whole}]})
        self.calls += 1
        self.held, self.has_stopped = self.held[call.end :], self._is_single
        self._skips_space, self._is_first_call = True, False
        if not self._format.syntax.opening:
            self._state = State.START

    def _show(self, marked: str) -> None:
        if not (text := self._format.markers.shown(marked)):
            return
        self._skips_space = False
        if self.reasoning is not None:
            self._deltas.append({"reasoning_content": text})
        else:
            self._state = State.TEXT
            self._show_text(text, is_last=False)

    def _show_text(self, text: str, is_last: bool) -> None:
        text, self._maybe_stop = self._maybe_stop + text, ""
        if self._stops and (
            stop := self._stops.search(text) or self._stops.search(text, partial=not is_last)
        ):
            text, self._maybe_stop = text[: stop.start()], stop[0] if stop.partial else ""
            if not stop.partial:
                self.has_stopped, self.stop_string = True, stop[0]
        if text:
            self._deltas.append({"content": text})


def add_deltas(message: dict[str, Any], deltas: Iterable[Delta]) -> dict[str, Any]:
    """A new message. As chat templates want them, its calls have their arguments as objects."""
    for delta in deltas:
        for key, value in delta.items():
            if key == "tool_calls":
                value = [_with_parsed_arguments(call) for call in value]
            message = message | {key: message[key] + value if key in message else value}
    return message


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"] | {"arguments": json.loads(call["function"]["arguments"])}
    return {"id": call["id"], "type": "function", "function": function}
