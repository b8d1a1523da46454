"""Reduces a tool's JSON Schema to alternatives that each have one type, or one value."""

from itertools import combinations
from typing import Any

from .rules import LONGEST_STRING, longest_string
from .values import Schema, resolve, type_of

_BOUNDS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"
KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "integer": _BOUNDS,
    "number": _BOUNDS,
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "object": ("properties", "required", "additionalProperties"),
    "boolean": (),
    "null": (),
}
_HARD = {
    *("not", "if", "contains", "uniqueItems", "unevaluatedItems", "unevaluatedProperties"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties", "dependencies"),
    *("dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
}
_COMBINING = "$ref", "allOf", "anyOf", "oneOf"
# Any other keyword describes a value, and does not restrict it.
_ASSERTIONS = _HARD.union(_COMBINING, ["type", "enum", "const", "nullable"], *KEYWORDS.values())
_NO_RESTRICTION = [
    ("uniqueItems", False),
    ("minProperties", 0),
    ("propertyNames", {"type": "string"}),
    ("nullable", False),
]
_DEEPEST = 48
_MOST_STEPS = 5_000


class Unsupported(Exception):
    """Its argument is the keyword."""


def _values(schema: Schema) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


class Reducer:
    """If the schema is not strict, what cannot be enforced is left out."""

    def __init__(self, root: Schema, is_strict: bool) -> None:
        self._root, self.is_strict, self._steps = root, is_strict, 0

    def give_up(self, keyword: str) -> None:
        if self.is_strict:
            raise Unsupported(keyword)

    def alternatives(self, schema: Any, depth: int) -> list[Schema]:
        """Each has a `const`, or a `type` and some of the KEYWORDS of that."""
        self._steps += 1
        if depth > _DEEPEST or self._steps > _MOST_STEPS:
            raise Unsupported("$ref or nesting, of which there is too much")
        if isinstance(schema, bool):
            return [{"type": kind} for kind in KEYWORDS if schema and kind != "integer"]
        own = {
            keyword: value
            for keyword, value in schema.items()
            if keyword in _ASSERTIONS and (keyword, value) not in _NO_RESTRICTION
        }
        if own.pop("nullable", False):
            return [*self.alternatives(own, depth + 1), {"type": "null"}]
        if keyword := next(filter(own.__contains__, _COMBINING), None):
            return self._combined(keyword, own.pop(keyword), own, depth + 1)
        for keyword in sorted(own.keys() & _HARD):
            self.give_up(keyword)
        declared = own.get("type") or [
            kind for kind in KEYWORDS if own.keys() & KEYWORDS[kind] and kind != "integer"
        ]
        types = [declared] if isinstance(declared, str) else declared or list(KEYWORDS)
        if not KEYWORDS.keys() >= set(types):
            raise Unsupported("type")
        if (values := _values(own)) is not None:
            return self._constants(values, {*types, *["integer"] * ("number" in types)}, own)
        return [{"type": kind} | {k: own[k] for k in KEYWORDS[kind] if k in own} for kind in types]

    def _constants(self, values: list[Any], types: set[str], schema: Schema) -> list[Schema]:
        self._steps += len(values) // 16
        for keyword in sorted(schema.keys() - {"type", "enum", "const", "format"}):
            self.give_up(keyword)
        if longest_string(values) > LONGEST_STRING:
            raise Unsupported(
                f"const or enum, whose strings may have {LONGEST_STRING} characters at most"
            )
        return [{"const": value} for value in values if type_of(value) in types]

    def _combined(self, keyword: str, value: Any, beside: Schema, depth: int) -> list[Schema]:
        if keyword == "$ref":
            if (target := resolve(value, self._root)) is None:
                self.give_up(keyword)
            value = [target or {}]
        if keyword in ("$ref", "allOf"):
            for each in value:
                beside = self._both(beside, each, keyword)
            return self.alternatives(beside, depth)
        groups = [self.alternatives(self._both(beside, each, keyword), depth) for each in value]
        if keyword == "oneOf" and self.is_strict:
            for first, second in combinations(groups, 2):
                if not all(self._are_disjoint(a, b, depth) for a in first for b in second):
                    raise Unsupported(keyword)
        return [each for group in groups for each in group]

    def _both(self, first: Schema, second: Any, keyword: str) -> Schema:
        """One schema that asks for what both do, as long as they speak of different things."""
        second = {} if second is True else second
        differ = any(
            first[name] != second[name] for name in first.keys() & second.keys() & _ASSERTIONS
        )
        pairs = (first, second), (second, first)
        if differ or any("properties" in a and "additionalProperties" in b for a, b in pairs):
            self.give_up(keyword)
            properties = first.get("properties", {}) | second.get("properties", {})
            return first | second | ({"properties": properties} if properties else {})
        return first | second  # type: ignore[no-any-return]

    def _are_disjoint(self, first: Schema, second: Schema, depth: int) -> bool:
        """By their types or values, or by those of a property that both require."""
        self._steps += 1
        if self._steps > _MOST_STEPS:
            return False
        if "const" in first and "const" in second:
            return bool(first["const"] != second["const"])
        kinds = {each.get("type") or type_of(each["const"]) for each in (first, second)}
        if kinds != {"object"}:
            return len(kinds) == 2 and kinds != {"integer", "number"}
        for key in set(first.get("required", ())) & set(second.get("required", ())):
            one, other = (
                self.alternatives(each.get("properties", {}).get(key, True), depth + 1)
                for each in (first, second)
            )
            if all(self._are_disjoint(a, b, depth + 1) for a in one for b in other):
                return True
        return False
