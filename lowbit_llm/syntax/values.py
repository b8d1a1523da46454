"""Reads the values of arguments, written as JSON, as Python literals or as Gemma 4 writes them."""

import json
import math
from typing import Any

import regex

Schema = dict[str, Any]

_DEEPEST = 100
_SPACE = regex.compile(r"\s*")
# Some templates teach a model not to escape quotes. One that nothing can follow is then text.
_STRING = regex.compile(
    r"""(["'])((?:[^"'\\]++|\\.|(?!\1\s*(?:[,:)\]}]|\Z))["'])*+)\1""", regex.DOTALL
)
_NOT_JSON = regex.compile(r"""(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\x([0-9a-fA-F]{2})|\\'|["\\]""")
_NUMBER = regex.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_CONSTANTS = {
    "true": True,
    "false": False,
    "null": None,
    "True": True,
    "False": False,
    "None": None,
}
_CONSTANT = regex.compile("|".join(_CONSTANTS))
_BARE_KEY = regex.compile(r"[^:,{}\[\]\n]{1,256}?(?=\s*:)")
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def after_space(text: str, at: int) -> int:
    return int(_SPACE.match(text, at).end())


def _as_json_escape(found: Any) -> str:
    if found[2]:
        return rf"\u00{found[2]}"
    return str(found[1] or ("'" if found[0] == r"\'" else "\\" + found[0]))


def _read_string(text: str, at: int, quote: str) -> tuple[str, int] | None:
    if quote and text.startswith(quote, at):
        end = text.index(quote, at + len(quote))
        return text[at + len(quote) : end], end + len(quote)
    if found := _STRING.match(text, at):
        string = json.loads(f'"{_NOT_JSON.sub(_as_json_escape, found[2])}"', strict=False)
        return string.encode(errors="replace").decode(), found.end()  # half a surrogate pair
    return None


def _read_key(text: str, at: int, quote: str) -> tuple[str, int]:
    if (key := _read_string(text, at, quote)) is None:
        if (bare := _BARE_KEY.match(text, at)) is None:
            raise ValueError("no key")
        key = bare[0], bare.end()
    if not text.startswith(":", at := after_space(text, key[1])):
        raise ValueError("no colon")
    return key[0], at + 1


def read_value(text: str, at: int, quote: str = "", depth: int = 0) -> tuple[Any, int]:
    """The value and where it ends. Raises ValueError if it is broken or unfinished."""
    at = after_space(text, at)
    if string := _read_string(text, at, quote):
        return string
    if found := _CONSTANT.match(text, at):
        return _CONSTANTS[found[0]], found.end()
    if (found := _NUMBER.match(text, at)) and abs(number := json.loads(found[0])) != math.inf:
        return number, found.end()
    closing = {"[": "]", "{": "}"}.get(text[at : at + 1])
    if closing is None or depth > _DEEPEST:
        raise ValueError("no value")
    keys, values, at = [], [], after_space(text, at + 1)
    while not text.startswith(closing, at):
        if closing == "}":
            key, at = _read_key(text, at, quote)
            keys.append(key)
        value, at = read_value(text, at, quote, depth + 1)
        values.append(value)
        if text.startswith(",", at := after_space(text, at)):
            at = after_space(text, at + 1)
        elif not text.startswith(closing, at):
            raise ValueError("no comma")
    return dict(zip(keys, values, strict=True)) if closing == "}" else values, at + 1


def type_of(value: Any) -> str:
    return _TYPES[type(value)]


def resolve(reference: Any, root: Schema) -> Any:
    """What a `$ref` points to within its own document, or None."""
    if not isinstance(reference, str) or not (reference + "/").startswith("#/"):
        return None
    part: Any = root
    for step in reference.split("/")[1:]:
        named = {str(i): each for i, each in enumerate(part)} if isinstance(part, list) else part
        step = step.replace("~1", "/").replace("~0", "~")
        part = named.get(step) if isinstance(named, dict) else None
    return part


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _alternatives(schema: Any, root: Schema) -> list[Schema]:
    """It, and all that it refers to or is combined of. The schema may be malformed."""
    found: dict[int, Schema] = {}
    unseen = [schema]
    while unseen:
        if isinstance(part := unseen.pop(), dict) and id(part) not in found:
            found[id(part)] = part
            unseen.append(resolve(part.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                unseen += _as_list(part.get(keyword))
    return list(found.values())


def _types(key: str, parameters: Schema) -> set[str]:
    declared = []
    for part in _alternatives(parameters, parameters):
        properties = part.get("properties")
        is_named = isinstance(properties, dict) and key in properties
        declared.append(part["properties"][key] if is_named else part.get("additionalProperties"))
    types = set()
    for part in _alternatives({"anyOf": declared}, parameters):
        types |= {name.lower() for name in _as_list(part.get("type")) if isinstance(name, str)}
        for keyword in part.keys() & {"enum", "const"}:
            types |= set(
                map(type_of, _as_list(part["enum"]) if keyword == "enum" else [part[keyword]])
            )
        types |= {"null"} if part.get("nullable") is True else set()
    return types


def typed(text: str, key: str, parameters: Schema) -> Any:
    """The value of an argument whose strings have no quotes, by the tool's schema."""
    types = _types(key, parameters)
    try:
        value, end = read_value(text, 0)
    except ValueError:
        return text
    kind = type_of(value)
    fits = kind in types or (kind == "integer" and "number" in types)
    if text[end:].strip() or ("string" in types and not fits):
        return text
    return text if kind == "string" and (not types or fits) else value
