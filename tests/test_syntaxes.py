"""What each family's template writes is read back, and its grammars allow just what they should."""

import json
import random

import jsonschema
import pytest
import torch
from syntax_templates import (
    FAMILIES,
    QUESTION,
    VOCABULARY,
    dialect_for,
    prompt_of,
    reply_to,
    tool,
    without_ids,
    written,
)
from tiny import TEMPLATE, tokenizer_with

from lowbit_llm.chat.dialect import Dialect
from lowbit_llm.syntax.reader import add_deltas
from lowbit_llm.syntax.table import SYNTAXES

every_family = pytest.mark.parametrize("name", FAMILIES)
PIECES = [*"ab \n\t'\"\\{}[],:<>=é你😀", "true", "null", "12", "</b>", "  x", "</function>"]
PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "mode": {"$ref": "#/$defs/Mode"},
    "names": {"type": "array", "items": {"type": "string"}},
    "more": {"type": "object"},
}
DEFINITIONS = {"$defs": {"Mode": {"enum": ["1", "fast"]}}}


def random_message(draw, most_calls, pieces=PIECES):
    def text():
        return "".join(draw.choices(pieces, k=draw.randrange(8)))

    def call():
        values = {
            "text": text(),
            "count": draw.randint(-99, 99),
            "ratio": draw.randint(-99, 99) / 8,
            "flag": draw.random() < 0.5,
            "maybe": draw.choice([None, 3]),
            "mode": draw.choice(["1", "fast"]),
            "names": [text() for _ in range(draw.randrange(3))],
            "more": {"b": [1, None, {}], "a": {"c": text()}},
        }
        arguments = dict(draw.sample(list(values.items()), draw.randrange(5)))
        return {"name": draw.choice(["read", "read_json", "fs.write-all"]), "arguments": arguments}

    message = {"tool_calls": [call() for _ in range(draw.randint(1, most_calls))]}
    return message | ({"reasoning_content": f"So {text()}."} if draw.random() < 0.5 else {})


def tools(strict):
    names = "read", "read_json", "fs.write-all"
    return [tool(name, PROPERTIES, strict, **DEFINITIONS) for name in names]


def read_in_random_cuts(dialect, text, draw):
    plan, prompt = prompt_of(dialect, tools=tools(False))
    ids = [each for each in dialect.tokenizer.encode(text) if each not in plan.stop_ids]
    marked, reader, message = plan.decode(ids), plan.reader(prompt), {}
    while marked:
        cut = draw.choice([1, 1, 2, 5, 40])
        message, marked = add_deltas(message, reader.read(marked[:cut], False)), marked[cut:]
    return without_ids(add_deltas(message, reader.read("", True)))


def same(first, second):
    """True is not 1."""
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)


@every_family
@pytest.mark.parametrize("has_tokens", [True, False])
def test_calls_are_read_back_however_the_text_is_cut(name, has_tokens):
    dialect, draw = dialect_for(name, has_tokens), random.Random(name)
    assert dialect.reply_format({})[0].syntax.calls == SYNTAXES[name].calls
    for _ in range(6):
        message = random_message(draw, 1 if FAMILIES[name].has_one_call else 3)
        if not FAMILIES[name].has_one_call and draw.random() < 0.5:
            message["content"] = "I will <look>."
        text = written(dialect, message, tools(False))
        text = text.removesuffix("<|call|>")
        assert same(read_in_random_cuts(dialect, text, draw), message), text


@every_family
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_grammar_of_strict_tools_lets_valid_calls_pass(name, choice):
    dialect, draw = (
        dialect_for(name, choice == "auto" or name == "Harmony"),
        random.Random(choice + name),
    )
    message = random_message(draw, 1 if FAMILIES[name].has_one_call else 2)
    text = written(dialect, message, tools(True))
    assert same(reply_to(dialect, text, tools=tools(True), tool_choice=choice), message), text


NARROW = {
    "code": {"type": "string", "pattern": r"^[A-C]{2}\d$"},
    "day": {"type": "string", "format": "date"},
    "note": {"type": "string", "minLength": 2, "maxLength": 4},
    "size": {"type": "integer", "minimum": 3, "maximum": 7},
    "pair": {"type": "array", "items": {"enum": ["x", 1, None]}, "minItems": 2, "maxItems": 3},
    "inner": {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]},
}


@every_family
def test_a_forced_strict_call_fits_its_schema_whatever_the_model_wants(name):
    torch.manual_seed(0)
    offered = [tool("other", {}), tool("set", NARROW, True, required=list(NARROW))]
    choice = {"type": "function", "function": {"name": "set"}}
    message = reply_to(
        dialect_for(name), "", lambda: torch.rand(1, VOCABULARY), tools=offered, tool_choice=choice
    )
    [call] = message.pop("tool_calls")
    assert (message, call["name"]) == ({}, "set")
    schema = offered[1]["function"]["parameters"]
    jsonschema.validate(call["arguments"], schema, format_checker=jsonschema.FormatChecker())


@every_family
def test_a_strict_call_is_corrected_and_a_single_one_ends_the_reply(name):
    dialect, offered = dialect_for(name), [tool("f", {"x": {"const": 1}}, True, required=["x"])]
    wrong = {"name": "f", "arguments": {"x": 7}}
    text = written(dialect, {"tool_calls": [wrong] * 2}, offered)
    message = reply_to(dialect, text, tools=offered, parallel_tool_calls=False)
    assert message == {"tool_calls": [{"name": "f", "arguments": {"x": 1}}]}


@every_family
def test_with_tools_and_a_format_the_model_chooses(name):
    dialect, offered = dialect_for(name), [tool("f", {})]
    asked = {"tools": offered, "response_format": {"const": {"name": "Ann"}}}
    call = {"reasoning_content": "Hm.", "tool_calls": [{"name": "f", "arguments": {}}]}
    assert reply_to(dialect, written(dialect, call, offered), **asked) == call
    wish = written(dialect, {"reasoning_content": "Hm.", "content": '{"name": "Amy"}'})
    assert reply_to(dialect, wish, **asked) == {
        "reasoning_content": "Hm.",
        "content": '{"name": "Ann"}',
    }


@every_family
def test_a_history_as_clients_send_it_shows_every_call_and_result(name):
    calls = [
        {"id": f"toolu_{i}", "function": {"name": "read", "arguments": f'{{"text": "file{i}"}}'}}
        for i in range(2)
    ]
    history = [
        *QUESTION,
        {"role": "assistant", "content": None, "reasoning_content": "Thought", "tool_calls": calls},
        *(
            {"role": "tool", "tool_call_id": f"toolu_{i}", "content": f"result{i}"}
            for i in range(2)
        ),
    ]
    dialect = dialect_for(name)
    prompt = dialect.tokenizer.decode(prompt_of(dialect, history, tools=tools(False))[1])
    assert prompt.index("Thought") < prompt.index("file0") < prompt.index("result0")
    assert prompt.index("file0") < prompt.index("file1") < prompt.index("result1")
    assert '\\"' not in prompt and "<tool_response>" not in prompt


def test_a_stop_string_ends_only_the_answer():
    dialect = dialect_for("Qwen XML")
    message = {
        "reasoning_content": "A;B",
        "tool_calls": [{"name": "read", "arguments": {"text": ";"}}],
    }
    text = written(dialect, message, tools(False))
    assert reply_to(dialect, text, tools=tools(False), stop=";") == message
    expected = {"reasoning_content": "A;;B", "content": "C;D"}
    assert reply_to(dialect, "<think>A;;B</think>C;D;;E", stop=[";;"]) == expected


def test_a_call_can_end_the_reasoning():
    dialect, call = dialect_for("Qwen XML"), [{"name": "read", "arguments": {}}]
    wish = "<think>Use <tool_call> tags.\n" + written(dialect, {"tool_calls": call}, tools(True))
    for choice in "auto", "required":
        message = reply_to(dialect, wish, tools=tools(True), tool_choice=choice)
        assert message == {"reasoning_content": "Use  tags.", "tool_calls": call}


def test_a_forced_call_comes_even_if_the_model_would_stop_in_its_reasoning():
    offered = [tool("f", {}, True)]
    message = reply_to(dialect_for("Qwen XML"), "<think>Hm", tools=offered, tool_choice="required")
    assert message == {"reasoning_content": "Hm", "tool_calls": [{"name": "f", "arguments": {}}]}


def test_harmonys_other_messages():
    wish = (
        "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
        "<|channel|>commentary to=functions.read <|constrain|>json"
        '<|message|>{"count":1}<|call|>More'
    )
    call = {"name": "read", "arguments": {"count": 1}}
    message = reply_to(dialect_for("Harmony"), wish, tools=tools(True))
    assert message == {"content": "One moment.", "tool_calls": [call]}


@pytest.mark.parametrize(
    ("name", "wish", "text"),
    [
        ("Llama", '{"name": "read", "age": 3}', None),
        ("Llama", '{"name": "Ann", "parameters": {}}', None),
        ("GLM", "A <tool_call>nothing</tool_call> B", "Anothing B"),
        ("Mistral", '[TOOL_CALLS]read[ARGS]{"count": oops}', 'read{"count": oops}'),
        ("LFM", "<|tool_call_start|>[read(text=open('x'))]", "[read(text=open('x'))]"),
        ("Mistral", "[TOOL_CALLS]read[ARGS]" + "[" * 500, "read" + "[" * 500),
    ],
    ids=range(6),
)
def test_what_is_no_call_of_an_offered_tool_comes_as_text(name, wish, text):
    assert reply_to(dialect_for(name), wish, tools=tools(False)) == {"content": text or wish}


def test_text_that_only_spells_a_marker_stays_text():
    dialect = dialect_for("Mistral")
    tokenizer, text = dialect.tokenizer, "[THINK]a[/THINK][TOOL_CALLS]read[ARGS]{}</s>"
    spelled = [token for character in text for token in tokenizer.encode(character)]
    assert reply_to(dialect, spelled, tools=tools(True)) == {"content": text}
    prompt = prompt_of(dialect, [{"role": "user", "content": text}], stop="!")[1]
    assert prompt == [*tokenizer.encode("<s>u:"), *spelled, *tokenizer.encode("</s><s>a:")]


@pytest.mark.parametrize(
    ("mention", "tokens", "name"),
    [
        ("<tool_call><function=F><parameter=K>", "", "Qwen XML"),
        ("<tool_call>F<arg_key>K</arg_key><arg_value>", "", "GLM"),
        ("", "<|tool_call_start|> <|tool_call_end|>", "LFM"),
        ("", "[TOOL_CALLS] [ARGS]", "Mistral"),
    ],
)
def test_a_template_that_shows_no_calls_is_known_by_its_markers(mention, tokens, name):
    dialect = Dialect(tokenizer_with(f"{{% if tools %}}{mention}{{% endif %}}{TEMPLATE}", tokens))
    message = {"tool_calls": [{"name": "read", "arguments": {"text": "7", "count": 7}}]}
    assert dialect.reply_format({})[0].syntax.calls == SYNTAXES[name].calls
    assert reply_to(dialect, written(dialect, message, tools(False)), tools=tools(False)) == message


@pytest.mark.parametrize(
    ("field", "wish"),
    [
        ({"open": "[C]", "content": "json"}, '[C]{"arguments": {"count": 1}, "name": "read"}[/C]'),
        (
            {"open_pattern": r"\s*\[C (?P<name>[\w.]+)\]", "content": "json"},
            '[C read]{"count": 1}[/C]',
        ),
        ({"open": "[C]", "content": "python-call-list"}, "[C][read(count=1)][/C]"),
        (
            {
                "open_pattern": r"\[C (?P<name>\w+)\]",
                "content": "xml-inline",
                "content_args": {"tag_pattern": r"<(?P<key>\w+)>\s*(?P<value>.*?)\s*</>"},
            },
            "[C read]<count>1</>[/C]",
        ),
    ],
)
def test_a_syntax_that_only_the_response_template_knows(field, wish):
    tokenizer = tokenizer_with(TEMPLATE)
    tokenizer.response_template = {
        "fields": {"tool_calls": field | {"close": "[/C]", "repeats": True}}
    }
    dialect, call = Dialect(tokenizer), {"name": "read", "arguments": {"count": 1}}
    assert reply_to(dialect, wish, tools=tools(False)) == {"tool_calls": [call]}
    offered = [tool("read", {"count": {"const": 1}}, True, required=["count"])]
    assert reply_to(dialect, "No", tools=offered, tool_choice="required") == {"tool_calls": [call]}
