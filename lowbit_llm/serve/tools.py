"""Tools: telling a model of them, and the grammar of a call."""

import json
from itertools import zip_longest
from typing import Any

from ..chat.history import Message
from .grammar import json_rule
from .protocol import ApiError, ChatRequest, Function, Tool

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"

_INSTRUCTIONS = (
    "You can call these functions, which are described in JSON Schema:\n"
    "<tools>\n{tools}\n</tools>\n"
    "To call one, answer in exactly this form:\n"
    f'{CALL_OPEN}{{{{"name": "function name", "arguments": {{{{"argument name": "value"}}}}}}}}'
    f"{CALL_CLOSE}\nIf none of them helps, answer in plain text."
)
# Without it a small model repeats its call. In the system message it has little effect.
_AFTER_RESULTS = "\nUse this result to answer in plain text, unless you need a different call."


def offered_functions(request: ChatRequest) -> list[Function]:
    """Those that the reply may call."""
    functions, choice = [tool.function for tool in request.tools or ()], request.tool_choice
    if isinstance(choice, Tool):
        functions = [each for each in functions if each.name == choice.function.name]
    if not functions and choice not in (None, "auto", "none"):
        raise ApiError(400, "tool_choice asks for a tool that is not in tools.", "tool_choice")
    return [] if choice == "none" else functions


def has_own_syntax(tokenizer: Any) -> bool:
    """Whether the tokenizer says how its model's calls are read."""
    template = getattr(tokenizer, "response_template", None) or {}
    return "tool_calls" in template.get("fields", ())


def template_takes_tools(tokenizer: Any) -> bool:
    """Whether the chat template describes tools, and asks for calls in a form that we can read."""
    template = str(tokenizer.chat_template)
    is_tagged_json = CALL_OPEN in template and '"arguments"' in template.replace("\\", "")
    return "tools" in template and (is_tagged_json or has_own_syntax(tokenizer))


def with_tools_as_text(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """For other templates: tools, calls and results become plain text."""
    plain = []
    for message, following in zip_longest(messages, messages[1:]):
        role, text = message["role"], message["content"]
        for call in message.get("tool_calls", ()):
            text += CALL_OPEN + json.dumps(call["function"], ensure_ascii=False) + CALL_CLOSE
        if role == "tool":
            role, text = "user", f"<tool_response>\n{text}\n</tool_response>"
            if tools and (following is None or following["role"] != "tool"):
                text += _AFTER_RESULTS
        rest = {key: message[key] for key in message.keys() - {"tool_calls", "tool_call_id"}}
        plain.append(rest | {"role": role, "content": text})
    if not tools:
        return plain
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instructions = _INSTRUCTIONS.format(tools=listed)
    if plain[0]["role"] == "system":
        instructions = f"{plain.pop(0)['content']}\n\n{instructions}"
    return [{"role": "system", "content": instructions}, *plain]


def call_rules(functions: list[Function]) -> str:
    rules = "value: " + " | ".join(f"call_{i}" for i in range(len(functions))) + "\n"
    for i, function in enumerate(functions):
        opening = json.dumps(f'{{"name": "{function.name}", "arguments": ')
        nothing = {"type": "object", "additionalProperties": False}
        schema = {"type": "object"} | (function.parameters or nothing)
        rules += f'call_{i}: {opening} arguments_{i} "}}"\n' + json_rule(f"arguments_{i}", schema)
    return rules
