"""A tool that is not strict never fails a request. A strict one is enforced or refused."""

from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import AnyUrl, BaseModel, Field, create_model
from syntax_templates import dialect_for, prompt_of, reply_to, tool, written
from tiny import tokenizer_with

from lowbit_llm.chat.dialect import Dialect


class Move(BaseModel):
    kind: Literal["move"]


class Tree(BaseModel):
    kind: Literal["tree"]
    children: list["Tree"] = []


def holding(kind, strict=False):
    if isinstance(kind, dict):
        return tool("f", {"x": kind}, strict, required=["x"])
    schema = create_model("Arguments", x=(kind, ...)).model_json_schema()
    return tool("f", schema.pop("properties"), strict, **schema)


def forced(name, offered, arguments):
    dialect = dialect_for(name)
    wish = written(dialect, {"tool_calls": [{"name": "f", "arguments": arguments}]}, [offered])
    message = reply_to(dialect, wish, limit=300, tools=[offered], tool_choice="required")
    return message["tool_calls"][0]["arguments"]


NESTED = {"kind": "tree", "children": [{"children": [], "kind": "tree"}]}
ENFORCED = [
    (Path, "a/b"),
    (AnyUrl, "https://example.org/a?b=1"),
    (bytes, "abc"),
    (Annotated[Move | Tree, Field(discriminator="kind")], NESTED),
    (tuple[int, str], [1, "a"]),
    (str | None, None),
    (dict[str, float], {"a": 0.5}),
    ({"type": "string", "nullable": True}, None),
    ({"type": "object", "propertyNames": {"type": "string"}}, {"a": 1}),
]
NOT_ENFORCED = [
    (set[str], ["a"], "uniqueItems"),
    (dict[Literal["a"], int], {"a": 1}, "propertyNames"),
    ({"type": "string", "pattern": r"^(?!\.)[a-z]+$"}, "a", "pattern"),
    ({"oneOf": [{"type": "object"}, {"required": ["a"]}]}, {"b": 1}, "oneOf"),
    ({"type": "integer", "minimum": 5, "maximum": 1}, 3, "minimum"),
    ({"$ref": "other.json"}, 1, r"\$ref"),
    ({"$ref": "#/properties/x"}, 1, r"\$ref"),
    ({"type": "int"}, 1, "type"),
    ({"properties": 3}, {}, "malformed"),
]


@pytest.mark.parametrize("name", ["JSON in tags", "Qwen XML", "Gemma 4"])
def test_everyday_schemas(name):
    for kind, value in ENFORCED:
        assert forced(name, holding(kind, strict=True), {"x": value}) == {"x": value}
    for kind, value, _ in NOT_ENFORCED:
        assert forced(name, holding(kind), {"x": value}) == {"x": value}


@pytest.mark.parametrize(
    ("name", "kind", "keyword"),
    [("Qwen XML", kind, keyword) for kind, _, keyword in NOT_ENFORCED]
    + [("JSON in tags", set[str], "uniqueItems")],
)
def test_a_strict_tool_is_refused_with_its_name_and_the_keyword(name, kind, keyword):
    with pytest.raises(ValueError, match=f"strict tool f .*{keyword}"):
        prompt_of(dialect_for(name), tools=[tool("g", {}, True), holding(kind, strict=True)])


def test_in_json_a_strict_tool_may_have_any_keyword_of_llguidance():
    kind = {"allOf": [{"type": "integer", "minimum": 1}, {"minimum": 9, "maximum": 9}]}
    assert forced("JSON in tags", holding(kind, strict=True), {"x": 2}) == {"x": 9}


@pytest.mark.parametrize("more", [{}, {"additionalProperties": False}])
def test_arguments_come_in_any_order(more):
    inner = {"type": "object", "properties": {"p": {}, "q": {}}} | more
    properties = {f"k{i}": {"type": "integer"} for i in range(70)} | {"inner": inner}
    arguments = {"k69": 1, "inner": {"q": 1, "p": 2}, "k2": 2, "k1": 3}
    arguments = {"k2": 2, "k1": 3} | arguments
    found = forced("JSON in tags", tool("f", properties, required=["k1"], **more), arguments)
    assert list(found.items()) == list(arguments.items())


def test_a_schema_that_multiplies_out_costs_little():
    def pair(index):
        return {"anyOf": [{"$ref": f"#/$defs/{index + 1}"}] * 2}

    definitions = {"$defs": {str(index): pair(index) for index in range(20)} | {"20": {}}}
    assert forced("GLM", tool("f", {"x": pair(-1)}, **definitions), {"x": 1}) == {"x": 1}
    with pytest.raises(ValueError, match="too much"):
        prompt_of(dialect_for("GLM"), tools=[tool("f", {"x": pair(-1)}, True, **definitions)])


def test_tools_on_which_the_template_fails_are_described_by_us():
    picky = "{% for t in tools or [] %}{{ t.function.description + t.function.parameters.type }}"
    picky += "{% endfor %}"
    dialect = Dialect(tokenizer_with(picky + dialect_for("GLM").tokenizer.chat_template))
    for function, is_ours in (
        ({"name": "f"}, False),
        ({"name": "f", "parameters": {"type": ["object"]}}, True),
    ):
        prompt = dialect.tokenizer.decode(prompt_of(dialect, tools=[function])[1])
        assert '"name": "f"' in prompt and ("<arg_key>argument name" in prompt) == is_ours


@pytest.mark.parametrize("is_open", [False, True])
def test_a_call_has_unlisted_arguments_only_if_the_schema_asks_for_them(is_open):
    offered = tool("f", {"x": {}, "z": {}}, **{"additionalProperties": True} if is_open else {})
    assert ("y" in forced("JSON in tags", offered, {"x": 1, "y": 2})) == is_open
