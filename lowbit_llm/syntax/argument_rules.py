"""The grammar of one tool's arguments, in any syntax. They may come in any order."""

import json
import re
from collections.abc import Callable
from typing import Any

from .forms import trimmed, write_value
from .rules import ANY_TEXT, GAP, Rules, json_rule
from .schemas import Reducer, Unsupported
from .table import Syntax
from .values import Schema, type_of

_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|[0-9]{2}(0[48]|[2468][048]|[13579][26])-02-29"  # noqa: E501
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_LABEL, _BYTE = (
    "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?",
    "(25[0-5]|(2[0-4]|1[0-9]|[1-9])?[0-9])",
)
_URI = r"([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*"
# Not every valid string matches, but only valid ones do.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": "P([0-9]+W|[0-9]+D|([0-9]+D)?T([0-9]+H([0-9]+M)?|[0-9]+M([0-9]+S)?|[0-9]+S))",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "hostname": rf"{_LABEL}(\.{_LABEL}){{0,2}}",
    "email": rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_LABEL}(\.{_LABEL})+",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "[0-9a-f]{1,4}(:[0-9a-f]{1,4}){7}|([0-9a-f]{1,4}:){1,3}(:[0-9a-f]{1,4}){1,4}|::1",
    "uri": rf"[a-z][a-z0-9+.-]*://({_LABEL}(\.{_LABEL})*(:[0-9]{{1,5}})?)?(/{_URI}(#{_URI})?)?",
}
# The rest of JSON Schema's own formats. A name such as pydantic's "path" restricts nothing.
_OTHER_FORMATS = re.compile(r"idn-.*|iri.*|uri-.*|.*json-pointer|regex")
_JSON_STRING = r'/"([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/'
_PYTHON_STRING = r"/'([^'\\]|\\.)*'/"
_BARE_KEY = "/[A-Za-z_][A-Za-z0-9_.-]{0,63}/"
_NUMBERS = {
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?/",
}
_COMMA = '"," " "?'
_MOST_TRACKED = 64  # the bits in the parameter of one of llguidance's rules
_MOST_ITEMS = 1000

Member = Callable[[str, Any, int], str | None]  # from a key's expression, a schema and a depth


def _regex(source: str) -> str:
    """JSON Schema's classes are those of ASCII, and Lark wants slashes escaped."""
    ascii_only = {r"\d": "[0-9]", r"\w": "[A-Za-z0-9_]", "/": r"\/", "\n": r"\n"}
    return (
        "/" + re.sub(r"\\.|[/\n]", lambda found: ascii_only.get(found[0], found[0]), source) + "/"
    )


class ArgumentRules:
    def __init__(self, rules: Rules, syntax: Syntax, parameters: Schema, is_strict: bool) -> None:
        self._rules, self._syntax, self._parameters = rules, syntax, parameters
        self._schemas = Reducer(parameters, is_strict)
        self._any_string = _JSON_STRING + f" | {_PYTHON_STRING}" * bool(syntax.argument)
        self._containers: dict[Any, tuple[str, Schema]] = {}
        # The keywords that only llguidance can judge, each with a schema that holds it.
        self.unchecked: list[tuple[str, Schema]] = []

    def arguments(self) -> str:
        choices = self._schemas.alternatives(self._parameters, 0)
        if not (objects := [each for each in choices if each.get("type") == "object"]):
            raise Unsupported("type")
        if not self._syntax.argument:
            return self._either(objects, 0)
        member, separator = self._keyword, _COMMA
        if self._syntax.has_raw_values:
            member, separator = self._raw_argument, '""'
        return self._rules.rule(*(self._members(o, member, separator, False, 0) for o in objects))

    def _keyword(self, key: str, schema: Any, depth: int) -> str | None:
        value = self._value(schema, depth)
        return value and self._rules.form(self._syntax.argument, key=key, value=value)

    def _raw_argument(self, key: str, schema: Any, depth: int) -> str | None:
        rules, (before, _, after) = self._rules, self._syntax.argument.partition("$value")
        newline, closing = '"\\n"' if before.endswith("\n") else '""', trimmed(after)
        strings, others = [], []
        for each in self._schemas.alternatives(schema, depth):
            if isinstance(each.get("const"), str):
                text = f"{newline}? {json.dumps(each['const'])} {newline}?"
                strings.append(f"{text} {rules.form(closing)}")
            elif each.get("type") == "string":
                text = self._text(each)
                text = text if text == ANY_TEXT else f"{newline} ({text}) {newline}"
                strings.append(rules.text_before(closing, text))
            else:
                others.append(each)
        values = {'"true"': strings}
        # Any text covers the other types too, unless the form says which one follows.
        if others and ("$is_string" in before or rules.text_before(closing) not in strings):
            values['"false"'] = [f"{GAP} {self._either(others, depth)} {GAP} {rules.form(closing)}"]
        written = [
            f"{rules.form(trimmed(before), key=key, is_string=kind)} {rules.rule(*choices)} {GAP}"
            for kind, choices in values.items()
            if choices
        ]
        return rules.rule(*written) if written else None

    def _value(self, schema: Any, depth: int) -> str | None:
        """None if no value fits."""
        choices = self._schemas.alternatives(schema, depth)
        return self._either(choices, depth) if choices else None

    def _either(self, choices: list[Schema], depth: int) -> str:
        return self._rules.rule(*(self._simple(each, depth) for each in choices))

    def _simple(self, schema: Schema, depth: int) -> str:
        if "const" in schema:
            return self._constant(schema["const"])
        kind, bounds = schema["type"], sorted(schema.keys() - {"type"})
        if kind in ("boolean", "null"):
            return " | ".join(map(self._constant, [True, False] if kind == "boolean" else [None]))
        if kind == "string":
            return self._string(schema)
        if kind in _NUMBERS:
            self.unchecked += [(keyword, schema) for keyword in bounds]
            return self._rules.rule(json_rule(schema)) if bounds else _NUMBERS[kind]
        # A schema can hold itself. It is kept with its rule, so that the ids stay its parts'.
        key = kind, *((keyword, id(schema[keyword])) for keyword in bounds)
        if key not in self._containers:
            name, _ = self._containers[key] = self._rules.new_name(), schema
            build = self._object if kind == "object" else self._array
            self._rules.define(name, build(schema, depth + 1))
        return self._containers[key][0]

    def _constant(self, value: Any) -> str:
        quote = self._syntax.quote
        if quote and isinstance(value, str):
            return self._rules.form(f"{quote}$value{quote}", value=json.dumps(value))
        if quote and type_of(value) in ("array", "object"):
            raise Unsupported("const")
        spellings = {write_value(value, ""), *([repr(value)] if self._syntax.argument else [])}
        return " | ".join(map(json.dumps, sorted(spellings)))

    def _text(self, schema: Schema) -> str:
        """A terminal's expression for the characters of a string."""
        conditions = []
        if schema.keys() & {"minLength", "maxLength"}:
            least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
            conditions.append(f"/(?s:.){{{least},{'' if most is None else int(most)}}}/")
        if (name := schema.get("format", "")) in _FORMATS and self._schemas.is_strict:
            conditions.append(_regex(_FORMATS[name]))
        elif _OTHER_FORMATS.fullmatch(name):
            self._schemas.give_up("format")
        if "pattern" in schema and self._schemas.is_strict:
            self.unchecked.append(("pattern", schema))
            source = schema["pattern"]
            before, after = source.startswith("^"), re.search(r"(?<!\\)\$\Z", source)
            core = _regex(f"({source[before : after.start() if after else None]})")
            conditions.append(f"({ANY_TEXT * (not before)} {core} {ANY_TEXT * (not after)})")
        return " & ".join(conditions) or ANY_TEXT

    def _string(self, schema: Schema) -> str:
        rules, text, quote = self._rules, self._text(schema), self._syntax.quote
        if quote:
            return f"{rules.form(quote)} {rules.text_before(quote, text)}"
        if text == ANY_TEXT:
            return self._any_string
        kept = {"type", "minLength", "maxLength"}
        if self._schemas.is_strict:
            kept |= {"pattern", "format"} if schema.get("format") in _FORMATS else {"pattern"}
        double = rules.rule(json_rule({key: schema[key] for key in schema if key in kept}))
        single = f'"\'" (({text}) & /[^\'\\\\]*/) "\'"'
        return f"{double} | {rules.terminal(single)}" if self._syntax.argument else double

    def _array(self, schema: Schema, depth: int) -> str:
        rest, first = schema.get("items", True), schema.get("prefixItems", [])
        if isinstance(rest, list):  # as older drafts write a tuple
            rest, first = False, rest
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if max(least, len(first)) > _MOST_ITEMS or (most is not None and most < least):
            raise Unsupported("minItems")
        if most is not None and most > _MOST_ITEMS:
            most = _MOST_ITEMS if self._schemas.is_strict else None
        item = self._value(rest, depth)
        items = [self._value(each, depth) for each in first] or ([item] if item else [])
        if item is None:
            most = len(items) if most is None else min(most, len(items))
        if None in items or (most is not None and most < least):
            raise Unsupported("items")
        items = items[: None if most is None else int(most)]
        after = '""'
        if most is None or most > len(items):
            limit = "" if most is None else int(most) - len(items)
            after = f"({_COMMA} {item}){{{max(0, least - len(items))},{limit}}}"
        for index in reversed(range(len(items))):
            after = self._rules.rule(f"{_COMMA if index else ''} {items[index]} {after}")
            after += "?" * (index >= least)
        return f'"[" {after} "]"'

    def _object(self, schema: Schema, depth: int) -> str:
        def member(key: str, schema: Any, depth: int) -> str | None:
            value = self._value(schema, depth)
            return value and f'{key} ":" " "? {value}'

        return f'"{{" {self._members(schema, member, _COMMA, not self._syntax.quote, depth)} "}}"'

    def _members(
        self, schema: Schema, member: Member, separator: str, has_quotes: bool, depth: int
    ) -> str:
        """Each property once at most. Others may follow the required ones."""
        rules, named = self._rules, schema.get("properties", {})
        # Small models make up arguments wherever they may, and most tools fail on those.
        is_open = not (named or (self._schemas.is_strict and "properties" in schema))
        others, required = schema.get("additionalProperties", is_open), schema.get("required", [])
        named = {key: named.get(key, others or True) for key in required} | named
        keys = {key: self._constant(key) if has_quotes else json.dumps(key) for key in named}
        members = [member(f"({keys[key]})", named[key], depth) for key in named]
        needed = len(set(required))
        if None in members[:needed] or needed > _MOST_TRACKED:
            raise Unsupported("required")
        known = list(filter(None, members))
        any_key = f"({self._any_string})" if has_quotes else _BARE_KEY
        other_key = rules.terminal(
            f"{any_key} & ~({' | '.join(keys.values())})" if keys else any_key
        )
        untracked = [*known[_MOST_TRACKED:], *filter(None, [member(other_key, others, depth)])]
        known = known[:_MOST_TRACKED]
        if not known:
            one = rules.rule(*untracked or ['""'])
            return f"({one} ({separator} {one})*)?" if untracked else one
        # The rules' parameter has a bit for each property that has been written.
        following, after = rules.new_name(), rules.new_name()
        if_complete = f" %if is_ones([0:{needed}])" if needed else ""
        rules.define(
            f"{following}::_",
            *(
                f"{rules.rule(m)} {after}::set_bit({i}) %if bit_clear({i})"
                for i, m in enumerate(known)
            ),
            *(f"{rules.rule(each)} {after}::_{if_complete}" for each in untracked),
        )
        if_any_left = "" if untracked else f" %if not(is_ones([0:{len(known)}]))"
        rules.define(
            f"{after}::_",
            f'""{if_complete}',
            f"{rules.rule(separator)} {following}::_{if_any_left}",
        )
        return rules.rule(f"{following}::0x0", *['""'] * (not needed))
