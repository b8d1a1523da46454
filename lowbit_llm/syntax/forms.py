"""The forms of `table.py`: filled in, or as regular expressions."""

import json
import re
from typing import Any

import regex

from .table import Syntax

# Bounded, or a run of white space would be searched again for each token that extends it.
SPACE = r"\s{0,32}"
_PARTS = re.compile(r"([\s~]+|\$(?:name|arguments|key|value|id|is_string))")
_PATTERNS = {
    "$name": r"(?P<name>[\w.-]{1,128})",
    "$key": r'(?P<key>[^<>="\n]{1,256}?)',
    "$id": r"[\w-]{1,64}",
    "$is_string": "(?P<is_string>true|false)",
}


def parts(form: str) -> list[str]:
    """Its placeholders, its gaps and the text between them."""
    return list(filter(None, _PARTS.split(form)))


def is_gap(part: str) -> bool:
    return part[0].isspace() or part[0] == "~"


def trimmed(form: str) -> str:
    return form.strip(" \n~")


def pattern(form: str) -> str:
    return "".join(
        SPACE if is_gap(part) else _PATTERNS.get(part) or regex.escape(part) for part in parts(form)
    )


def filled(form: str, **values: str) -> str:
    return "".join(
        values[part[1:]] if part[0] == "$" and part[1:] in values else part.replace("~", "")
        for part in parts(form)
    )


def write_value(value: Any, quote: str) -> str:
    """As JSON or, with a `quote`, as Gemma 4 writes it."""
    if quote and isinstance(value, str):
        return quote + value + quote
    if quote and isinstance(value, list):
        return "[" + ",".join(write_value(each, quote) for each in value) + "]"
    if quote and isinstance(value, dict):
        return "{" + ",".join(f"{k}:{write_value(v, quote)}" for k, v in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def write_arguments(syntax: Syntax, arguments: dict[str, Any]) -> str:
    if not syntax.argument:
        return write_value(arguments, syntax.quote)
    written = []
    for key, value in arguments.items():
        is_raw = syntax.has_raw_values and isinstance(value, str)
        text = value if is_raw else write_value(value, syntax.quote)
        written.append(filled(syntax.argument, key=key, value=text, is_string=json.dumps(is_raw)))
    return ("" if syntax.has_raw_values else ", ").join(written)


def write_calls(syntax: Syntax, calls: list[tuple[str, dict[str, Any]]]) -> str:
    """Each is a name and its arguments."""
    written = (
        filled(syntax.calls[0], name=name, arguments=write_arguments(syntax, given), id=str(index))
        for index, (name, given) in enumerate(calls)
    )
    return filled(syntax.opening) + filled(syntax.separator).join(written) + filled(syntax.closing)
