"""Splits a reply, as it grows, into reasoning, text and tool calls."""

import json
import uuid
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from .tools import CALL_CLOSE, CALL_OPEN

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
# Bounded, or the parser would search a run of white space again for each token that extends it.
_SPACE = r"\s{0,32}"

Delta = dict[str, Any]  # a part of an OpenAI message


def tagged_template(with_calls: bool) -> dict[str, Any]:
    """A response template for the tags that most open models use."""
    fields: dict[str, Any] = {
        "reasoning_content": {
            "open_pattern": rf"\A{_SPACE}{THINK_OPEN}{_SPACE}",
            "close_pattern": f"{_SPACE}{THINK_CLOSE}{_SPACE}",
            "content": "text",
        },
        "content": {"content": "text"},
    }
    if with_calls:
        fields["tool_calls"] = {
            "open_pattern": f"{_SPACE}{CALL_OPEN}",
            "close_pattern": f"{CALL_CLOSE}{_SPACE}",
            "content": "text",
            "repeats": True,
        }
    return {"start_anchor": "\0", "fields": fields}


class Reader:
    """For a plain completion."""

    calls = 0

    def read(self, text: str, is_last: bool) -> list[Delta]:
        return [{"content": text}] if text else []


class MessageReader(Reader):
    def __init__(self, parser: ResponseParser, names: set[str], content_is_call: bool) -> None:
        """`content_is_call`: a grammar makes all that follows the reasoning one bare call."""
        self._parser: ResponseParser | None = parser
        self._names, self._content_is_call = names, content_is_call
        self._call_text = ""

    def _calls(self, value: Any) -> list[Delta]:
        """What is not a whole call of an offered tool reaches the client as text."""
        text, self._call_text = self._call_text, ""
        try:
            value = json.loads(value) if isinstance(value, str) else value
            listed = value if isinstance(value, list) else [value]
            functions = [each.get("function", each) for each in listed]
            named = [(function["name"], function.get("arguments", {})) for function in functions]
            if not named or not {name for name, _ in named} <= self._names:
                raise ValueError
        except (ValueError, AttributeError, KeyError, TypeError, RecursionError):
            return super().read(text, False)
        deltas: list[Delta] = []
        for name, arguments in named:
            function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
            call = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
            deltas.append({"tool_calls": [{"index": self.calls, **call}]})
            self.calls += 1
        return deltas

    def read(self, text: str, is_last: bool) -> list[Delta]:
        if self._parser is None:
            return super().read(text, is_last)
        try:
            events = self._parser.feed(text) + (self._parser.finalize()[1] if is_last else [])
        except ValueError:  # the model broke its own syntax
            self._parser = None
            return super().read(self._call_text + text, is_last)
        deltas: list[Delta] = []
        for event in events:
            field = event["field"]
            is_reasoning = field in ("reasoning_content", "thinking")
            is_call = field == "tool_calls" or (self._content_is_call and not is_reasoning)
            if event["type"] == "region_close" and is_call:
                deltas += self._calls(event["value"])
            elif event["type"] == "region_chunk" and is_call:
                self._call_text += event["text"]
            elif event["type"] == "region_chunk":
                deltas.append({"reasoning_content" if is_reasoning else "content": event["text"]})
        return deltas
