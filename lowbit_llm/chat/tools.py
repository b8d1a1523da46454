"""Puts tools, and a history with calls, results and reasoning, into a template's own form."""

import json
import re
from collections.abc import Iterator
from itertools import count, zip_longest
from typing import Any

from ..syntax.forms import write_calls
from ..syntax.rules import SchemaError
from ..syntax.table import Syntax
from ..syntax.tool import Tool
from .history import Message, text_parts, with_plain_text
from .tool_template import ANY_ID, SHORT_ID, ToolTemplate

_INSTRUCTIONS = (
    "You can call these functions, which are described in JSON Schema:\n"
    "<tools>\n{tools}\n</tools>\n"
    "To call one, answer in exactly this form:\n"
    "{call}\nIf none of them helps, answer in plain text."
)
# Without it a small model repeats its call. In the system message it has little effect.
_AFTER_RESULTS = "\nUse this result to answer in plain text, unless you need a different call."


def _around(before: str, content: Any, after: str) -> Any:
    if isinstance(content, list):
        return text_parts(*filter(None, [before])) + content + text_parts(*filter(None, [after]))
    return before + (content or "") + after


def _name_and_arguments(call: Any) -> tuple[str, dict[str, Any]]:
    try:
        function = call.get("function", call)
        arguments = function.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        return function["name"], dict((arguments or {}).items())
    except (AttributeError, KeyError, ValueError, RecursionError):
        message = "A tool call has no name, or its arguments are not JSON, or not an object."
        raise SchemaError(message, "messages") from None


def _linked(messages: list[Message], template: ToolTemplate) -> Iterator[Message]:
    """Each call with an id that the template takes, and each result with its call's id and name."""
    shape, numbers, unanswered = template.shape, count(), list[tuple[Any, str, str]]()
    for message in messages:
        if message.get("tool_calls"):
            calls, unanswered = [], []
            for call in message["tool_calls"]:
                name, arguments = _name_and_arguments(call)
                given, id = call.get("id"), shape.id.format(name=name, number=next(numbers))
                is_short = shape.id == SHORT_ID and re.fullmatch("[A-Za-z0-9]{9}", str(given))
                id = given if given and (shape.id == ANY_ID or is_short) else id
                calls.append(shape.call(id, name, arguments))
                unanswered.append((given, id, name))
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and unanswered:
            own = [each for each in unanswered if each[0] == message.get("tool_call_id")]
            unanswered.remove(answered := (own or unanswered)[0])
            message = {"name": answered[2]} | message | {"tool_call_id": answered[1]}
        yield message


def _one_call_each(messages: list[Message]) -> list[Message]:
    """A message with several calls becomes several, each followed by its result."""
    split, later = list[Message](), list[Message]()
    for message in messages:
        calls = message.get("tool_calls") or []
        for waiting in later[:]:
            if (
                message["role"] != "tool"
                or message["tool_call_id"] == waiting["tool_calls"][0]["id"]
            ):
                split.append(waiting)
                later.remove(waiting)
        split.append(message | {"tool_calls": calls[:1]} if calls else message)
        later += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
    return split + later


def _with_reasoning(message: Message, template: ToolTemplate) -> Message:
    """Under the template's own key. One that has no place for it was trained without it."""
    if message["role"] != "assistant" or "reasoning_content" not in message:
        return message
    thought, key = message["reasoning_content"], template.reasoning_key
    rest = {name: value for name, value in message.items() if name != "reasoning_content"}
    if not thought:
        return rest
    if key and message.get("tool_calls") and not template.takes_text_with_reasoning:
        text = with_plain_text(message).get("content") or ""
        return rest | {key: f"{thought}\n\n{text}".strip(), "content": ""}
    if key:
        return rest | {key: thought}
    for each in template.syntax.reasoning:
        if each.is_content:
            before = each.opening + thought + each.closing
            return rest | {"content": _around(before, message.get("content"), "")}
    return message


def _calls_as_text(message: Message, syntax: Syntax) -> Message:
    message = dict(message)
    if calls := message.pop("tool_calls", None):
        text = write_calls(syntax, list(map(_name_and_arguments, calls)))
        message["content"] = _around("", message.get("content"), text)
    return message


def results_as_text(messages: list[Message], has_tools: bool) -> list[Message]:
    plain = []
    for message, following in zip_longest(messages, messages[1:]):
        if message["role"] == "tool":
            is_last = following is None or following["role"] != "tool"
            after = "\n</tool_response>" + _AFTER_RESULTS * (has_tools and is_last)
            message = {
                "role": "user",
                "content": _around("<tool_response>\n", message["content"], after),
            }
        plain.append(message)
    return plain


def in_template_form(
    messages: list[Message], template: ToolTemplate, has_tools: bool
) -> list[Message]:
    """What the template cannot show becomes plain text."""
    messages = list(_linked(messages, template))
    if template.shows_calls and not template.shows_many_calls:
        messages = _one_call_each(messages)
    messages = [_with_reasoning(message, template) for message in messages]
    if not template.shows_calls:
        messages = [_calls_as_text(message, template.syntax) for message in messages]
    empty = {"content": template.shape.no_content}
    messages = [m | empty if m.get("tool_calls") and not m.get("content") else m for m in messages]
    return messages if template.shows_results else results_as_text(messages, has_tools)


def _completed(tool: Tool) -> dict[str, Any]:
    """Many templates fail on a tool that lacks a description or parameters."""
    function = {"description": ""} | tool.described["function"]
    parameters = {"type": "object", "properties": {}, "required": []} | function.get(
        "parameters", {}
    )
    return {"type": "function", "function": function | {"parameters": parameters}}


def with_tools(
    messages: list[Message], tools: list[Tool], template: ToolTemplate
) -> tuple[list[Message], dict[str, Any]]:
    """The messages, and variables for the template. If that fails on a schema, we describe them."""
    for described in [tool.described for tool in tools], list(map(_completed, tools)):
        if template.can_describe(described):
            return messages, {"tools": described}
    listed = "\n".join(json.dumps(tool.described["function"], ensure_ascii=False) for tool in tools)
    call = write_calls(template.syntax, [("function name", {"argument name": "value"})])
    instructions = _INSTRUCTIONS.format(tools=listed, call=call)
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": instructions}, *messages], {}
    system = messages[0] | {"content": _around("", messages[0]["content"], f"\n\n{instructions}")}
    return [system, *messages[1:]], {}
