"""The grammars that one request asks for: of its calls, and of an answer in JSON."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer

from .argument_rules import ArgumentRules
from .forms import trimmed
from .grammar import compile_grammar, try_grammar
from .reader import ReplyFormat
from .rules import GAP, Rules, SchemaError, json_rule
from .schemas import Unsupported
from .tool import Tool
from .values import Schema

# What a schema that is no JSON Schema raises on its way.
_MALFORMED = AttributeError, TypeError, KeyError, ValueError, OverflowError, RecursionError


class _Arguments(NamedTuple):
    tool: Tool
    rule: str
    lark: str
    unchecked: list[tuple[str, Schema]]

    @property
    def subject(self) -> str:
        keywords = ", ".join(sorted({keyword for keyword, _ in self.unchecked}))
        return f"The strict tool {self.tool.name}" + (f" (keyword: {keywords})" if keywords else "")


def _arguments(format: ReplyFormat, tool: Tool, prefix: str, schema: Schema) -> _Arguments:
    rules = Rules(format.markers, prefix)
    writer = ArgumentRules(rules, format.syntax, schema, tool.is_strict)
    rule = writer.arguments()
    return _Arguments(tool, rule, str(rules), writer.unchecked)


def _loose_arguments(
    format: ReplyFormat, tool: Tool, prefix: str, vocabulary: LLTokenizer
) -> _Arguments:
    """By as much of the schema as can be enforced, which may be nothing."""
    with suppress(Unsupported, *_MALFORMED):
        found = _arguments(format, tool, prefix, tool.parameters)
        compile_grammar(vocabulary, f"start: {found.rule}\n{found.lark}", tool.name, "tools")
        return found
    return _arguments(format, tool, prefix, {"type": "object"})


def _strict_arguments(format: ReplyFormat, tool: Tool, prefix: str) -> _Arguments:
    refusal = f"The strict tool {tool.name} cannot be enforced"
    try:
        return _arguments(format, tool, prefix, tool.parameters)
    except Unsupported as unsupported:
        [keyword] = unsupported.args
    except _MALFORMED as error:
        raise SchemaError(f"{refusal}: its schema is malformed ({error}).", "tools") from None
    if format.syntax.argument or format.syntax.quote or "at most" in keyword:
        remedy = "Remove that, or set strict to false."
        raise SchemaError(f"{refusal} because of its keyword {keyword}. {remedy}", "tools")
    # llguidance knows more keywords, but only for JSON, and with the properties in their order.
    lark = f"{prefix}: {json_rule(tool.parameters)}\n"
    return _Arguments(tool, prefix, lark, [(keyword, tool.parameters)])


def _check_strict(found: list[_Arguments], vocabulary: LLTokenizer) -> None:
    risky = [
        (each, schema)
        for each in found
        for _, schema in each.unchecked
        if schema is each.tool.parameters or "pattern" in schema
    ]
    if risky:
        lark = "start: " + "\n  | ".join(json_rule(schema) for _, schema in risky)
        subjects = "; ".join(dict.fromkeys(each.subject for each, _ in risky))
        try_grammar(lark, subjects[:500], "tools")
    for each in found:
        compile_grammar(vocabulary, f"start: {each.rule}\n{each.lark}", each.subject, "tools")


def _lead(rules: Rules, format: ReplyFormat) -> str:
    """What may come between the prompt, or the reasoning, and the rest of the reply."""
    opening = format.syntax.next_message[1]
    return f"({rules.form(opening)})? {GAP}" if opening else GAP


def _calls(format: ReplyFormat, found: list[_Arguments]) -> str:
    rules, syntax = Rules(format.markers, "calls"), format.syntax
    forms = [form for form in syntax.calls if form.index("$name") < form.index("$arguments")]
    call = rules.rule(
        *(
            rules.form(trimmed(form), name=json.dumps(each.tool.name), arguments=each.rule)
            for form in forms
            for each in found
        )
    )
    opening, separator, closing = map(trimmed, (syntax.opening, syntax.separator, syntax.closing))
    whole = f"{call} ({rules.form(f'~{separator}~')} {call})*"
    if opening:
        whole = f"{rules.form(opening + '~')} {whole} {rules.form(closing and '~' + closing)}"
    return f"start: {_lead(rules, format)} {whole}\n{rules}" + "".join(each.lark for each in found)


def calls_grammar(format: ReplyFormat, tools: Sequence[Tool], vocabulary: LLTokenizer) -> LLMatcher:
    named = [(tool, f"tool{index}") for index, tool in enumerate(tools)]
    strict = [_strict_arguments(format, tool, prefix) for tool, prefix in named if tool.is_strict]
    _check_strict(strict, vocabulary)
    named = [(tool, prefix) for tool, prefix in named if not tool.is_strict]
    loose = [_loose_arguments(format, tool, prefix, vocabulary) for tool, prefix in named]
    with suppress(SchemaError):
        return compile_grammar(vocabulary, _calls(format, strict + loose), "", "tools")
    # Together they were too large.
    loose = [_arguments(format, tool, prefix, {"type": "object"}) for tool, prefix in named]
    subject = f"The strict tools {', '.join(each.tool.name for each in strict):.500} together"
    return compile_grammar(vocabulary, _calls(format, strict + loose), subject, "tools")


def json_grammar(format: ReplyFormat | None, schema: Schema, vocabulary: LLTokenizer) -> LLMatcher:
    """Without a `format`, for plain text."""
    value, subject = f"value: {json_rule(schema)}\n", "The schema in response_format"
    try_grammar(f"start: value\n{value}", subject, "response_format")
    lead = r"/[ \n]{1,2}/?"
    if format is not None and format.syntax.answers:
        rules = Rules(format.markers, "answer")
        openings = " | ".join(rules.form(trimmed(form)) for form in format.syntax.answers)
        lead = f"{_lead(rules, format)} ({openings})"
    return compile_grammar(vocabulary, f"start: {lead} value\n{value}", subject, "response_format")


def reasoning_grammar(format: ReplyFormat, vocabulary: LLTokenizer) -> LLMatcher:
    """Of the markers that open it."""
    rules = Rules(format.markers, "reasoning")
    openings = " | ".join(rules.form(trimmed(each.opening)) for each in format.syntax.reasoning)
    return compile_grammar(
        vocabulary, f"start: {_lead(rules, format)} ({openings})", "Reasoning", ""
    )
