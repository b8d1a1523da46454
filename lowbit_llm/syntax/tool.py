"""Tools and formats of answers, in the shapes in which callers give them."""

import re
from dataclasses import dataclass
from typing import Any

from transformers.utils import get_json_schema

from .rules import SchemaError
from .values import Schema

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True, eq=False)
class Tool:
    name: str
    parameters: Schema
    is_strict: bool
    described: dict[str, Any]  # for a chat template


def tool_as_json(given: Any) -> Any:
    """A function is described by its annotations and its docstring."""
    return get_json_schema(given) if callable(given) else given


def _tool(given: Any, index: int) -> Tool:
    given = tool_as_json(given)
    function = given.get("function", given) if isinstance(given, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not (function and isinstance(name, str) and re.fullmatch(r"[\w.-]{1,128}", name)):
        raise SchemaError(
            f"tools[{index}] must be a function, or a dict whose function has a name of up to 128 "
            'letters, digits, "_", "-" and ".".',
            "tools",
        )
    parameters = function.get("parameters") or _NO_PARAMETERS
    if not isinstance(parameters, dict):
        raise SchemaError(f"The parameters of the tool {name} must be a JSON Schema.", "tools")
    shown = {k: v for k, v in function.items() if k not in ("strict", "type") and v is not None}
    described = {"type": "function", "function": shown}
    return Tool(name, {"type": "object"} | parameters, bool(function.get("strict")), described)


def offered_tools(tools: Any, choice: Any) -> list[Tool]:
    """Those that the reply may call."""
    if not isinstance(tools or [], list | tuple):
        raise TypeError(f"tools must be a list, not {type(tools).__name__}.")
    offered = [_tool(each, index) for index, each in enumerate(tools or ())]
    if choice not in (None, "auto", "none", "required"):
        named = choice.get("function", choice) if isinstance(choice, dict) else {"name": choice}
        offered = [tool for tool in offered if tool.name == named.get("name")]
    if not offered and choice not in (None, "auto", "none"):
        raise SchemaError("tool_choice asks for a tool that is not in tools.", "tool_choice")
    return [] if choice == "none" else list({tool.name: tool for tool in offered}.values())


def format_as_json(given: Any) -> Any:
    """A pydantic model stands for its schema."""
    return given.model_json_schema() if hasattr(given, "model_json_schema") else given


def answer_schema(response_format: Any) -> Schema | None:
    """From OpenAI's `response_format`, a JSON Schema or a pydantic model. None for free text."""
    if (given := format_as_json(response_format)) is None:
        return None
    if not isinstance(given, dict):
        problem = "response_format must be a dict or a pydantic model."
    elif "json_schema" in given and given.get("type") != "json_schema":
        problem = 'A json_schema needs the type "json_schema".'
    elif given.get("type") == "text":
        return None
    elif given.get("type") == "json_object":
        return given.get("schema") or {"type": "object"}
    elif given.get("type") != "json_schema":
        return given
    elif isinstance(schema := (given.get("json_schema") or given).get("schema"), dict):
        return schema
    else:
        problem = "response_format lacks its json_schema."
    raise SchemaError(problem, "response_format")
