"""Which syntax a model has. Its templates and tokens tell, so its name does not matter."""

import re
from dataclasses import replace
from typing import Any

from .forms import filled, write_arguments
from .table import REASONING, SYNTAXES, THINK, Reasoning, Syntax, json_calls

PROBE_NAME, PROBE_ARGUMENTS = "probe_function", {"probe_key": "probe_value"}
_TAG = re.compile(r'<[^<>$\s"~]+>?|\[[A-Z_]+\]')
_JSON_KEY = re.compile(r'"\w+"')
_GROUP = re.compile(r"\(\?P<(name|key|value)>(?:\[(?:\\.|[^]])*]|[^()])*\)")
_SPACES = re.compile(r"(?:\\s|\\n|\n| )[*+?]|\\n")
_REASONING_FIELDS = "reasoning_content", "thinking", "reasoning"


def _squeezed(text: str) -> str:
    return "".join(text.split())


def syntax_of_call(rendered: str) -> Syntax | None:
    """By a prompt in which a template has written the probe's call."""
    best: tuple[int, Syntax | None] = 0, None
    for syntax in SYNTAXES.values():
        arguments = write_arguments(syntax, PROBE_ARGUMENTS)
        for rank, form in enumerate(syntax.calls):
            whole = syntax.opening + form  # some templates forget to close a single call
            expected = _squeezed(filled(whole, name=PROBE_NAME, arguments=arguments, id="\0"))
            source = re.escape(expected.replace("'", '"')).replace("\0", r"\w+")
            score = 100 * len(expected) - rank
            if score > best[0] and re.search(source, _squeezed(rendered).replace("'", '"')):
                best = score, syntax
    return best[1]


def syntax_by_signs(evidence: str, with_keys: bool) -> Syntax | None:
    """By the markers that a text mentions. `with_keys`: it must mention those of JSON too."""
    best: tuple[int, Syntax | None] = 0, None
    for syntax in SYNTAXES.values():
        heads = syntax.opening + syntax.calls[0].partition("$arguments")[0]
        heads += syntax.argument.partition("$value")[0]
        signs = syntax.signs or _TAG.findall(heads) + _JSON_KEY.findall(heads) * with_keys
        if (score := len("".join(signs))) > best[0] and all(sign in evidence for sign in signs):
            best = score, syntax
    return best[1]


def _form(source: str) -> str:
    """Of a regular expression that has only text, white space and named groups."""
    source = _SPACES.sub("~", _GROUP.sub("\0\\1", source.removeprefix("(?s)")))
    if re.search(r"[.^$*+?()|\[]", re.sub(r"\\\W", "", source)) or re.search(r"\\\w", source):
        raise ValueError("the pattern is not a form")
    return re.sub(r"\\(.)", r"\1", source).replace("\0", "$")


def _delimiter(field: dict[str, Any], side: str) -> str:
    if f"{side}_pattern" in field:
        return _form(field[f"{side}_pattern"])
    given = field.get(side, "")
    return str(given if isinstance(given, str) else given[0])


def _calls_of_field(field: dict[str, Any]) -> Syntax:
    opening, closing = _delimiter(field, "open"), _delimiter(field, "close")
    content, options = field.get("content"), field.get("content_args", {})
    if not opening or content not in ("json", "xml-inline", "python-call-list"):
        raise ValueError("the calls have no form")
    if content == "python-call-list":
        return replace(SYNTAXES["Python list"], opening=f"{opening}~[", closing=f"]~{closing}")
    quote = options.get("string_delims", [[""]])[0][0]
    if "$name" in opening:
        argument = _form(options["tag_pattern"]) if content == "xml-inline" else ""
        argument = argument.replace("~$value~", "\n$value\n")
        return Syntax((f"{opening}~$arguments~{closing}",), argument=argument, quote=quote)
    # A transform says which keys hold the name and the arguments: "{content.args}" or "{args}".
    function = field.get("transform", {}).get("function")
    named = function if isinstance(function, dict) else {}
    name, arguments = (
        named.get(key, key).strip("{}").rpartition(".")[2] for key in ("name", "arguments")
    )
    if field.get("transform_each") or not field.get("repeats"):
        return Syntax(json_calls("", "", name, arguments), f"{opening}~[", ", ", f"]~{closing}")
    return Syntax(json_calls(f"{opening}~", f"~{closing}", name, arguments), quote=quote)


def syntax_of_response_template(template: dict[str, Any] | None) -> Syntax | None:
    """None if it has no calls, or finds them by patterns that no grammar can be made from."""
    try:
        return _calls_of_field((template or {})["fields"]["tool_calls"])
    except (KeyError, ValueError):
        return None


def with_reasoning(syntax: Syntax, evidence: str, template: dict[str, Any] | None) -> Syntax:
    """Any syntax of calls may go with any of reasoning. `template` is a response template."""
    found = [each for each in REASONING if each is THINK or each.closing in evidence]
    ignored: list[str] = []
    for name, field in (template or {}).get("fields", {}).items():
        try:
            pair = _delimiter(field, "open").strip("~\n"), _delimiter(field, "close").strip("~\n")
        except ValueError:
            continue
        if name in _REASONING_FIELDS and all(pair):
            found.append(Reasoning(*pair))
        elif name == "content" and pair[0]:
            ignored += pair
    by_opening = {each.opening: each for each in reversed([*syntax.reasoning, *found])}
    reasoning = tuple(reversed(by_opening.values()))
    return replace(syntax, reasoning=reasoning, ignored=(*syntax.ignored, *ignored))
