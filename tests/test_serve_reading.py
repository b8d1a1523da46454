"""Reasoning, tool calls and grammars, on replies that the test dictates."""

import json

import pytest
import torch
from tiny import TEMPLATE, byte_tokenizer, low_bit_model, tokenizer_with

from lowbit_llm.batching.job import Listener
from lowbit_llm.chat.tools import results_as_text
from lowbit_llm.serve.planner import Planner
from lowbit_llm.serve.protocol import ChatRequest, parse

PARAMETERS = {"properties": {"x": {"const": 1}}, "required": ["x"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": PARAMETERS}}]
CALL = '{"name": "add", "arguments": {"x": 1}}'


@pytest.fixture(scope="module")
def model():
    return low_bit_model()


def planned(model, tokenizer, **fields):
    body = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0} | fields
    planner = Planner(model, tokenizer, 2000, {})
    [choice] = planner.plan(parse(ChatRequest, json.dumps(body).encode()), Listener())
    return choice


def answer(model, wish, template=TEMPLATE, response_template=None, **fields):
    """The message that results when the model tries to write `wish`, byte by byte."""
    tokenizer = byte_tokenizer.__wrapped__()
    tokenizer.chat_template, tokenizer.response_template = template, response_template
    choice = planned(model, tokenizer, **fields)
    job, wanted, sent, message = choice.job, tokenizer.encode(wish), 0, {}
    while not job.has_ended:
        logits = torch.zeros(1, 264)
        logits[0, wanted.pop(0) if wanted else tokenizer.eos_token_id] = 9
        job.choose(logits)
        for delta in choice.reader.read(job.completion.text[sent:], job.has_ended):
            for name, value in delta.items():
                value = [call["function"] for call in value] if name == "tool_calls" else value
                message[name] = message.get(name, type(value)()) + value
        sent = len(job.completion.text)
    return message


ADD = {"name": "add", "arguments": '{"x": 1}'}
THINKS = TEMPLATE + "<think>\n"


@pytest.mark.parametrize(
    ("wish", "fields", "expected"),
    [
        (" plain <b> 你好 \n", {}, {"content": " plain <b> 你好 \n"}),
        ("<think>\nhm\n</think>\n\nYes", {}, {"reasoning_content": "hm", "content": "Yes"}),
        ("hm</think>Yes", {"template": THINKS}, {"reasoning_content": "hm", "content": "Yes"}),
        ("<think>cut sh", {}, {"reasoning_content": "cut sh"}),
        ("The tag <think> is text", {}, {"content": "The tag <think> is text"}),
        ("<tool_call>no tools", {}, {"content": "<tool_call>no tools"}),
        (
            f"Sure.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>",
            {"tools": TOOLS},
            {"content": "Sure.", "tool_calls": [ADD, ADD]},
        ),
        (
            f"<tool_call>{CALL}</tool_call>" * 2,
            {"tools": TOOLS, "parallel_tool_calls": False},
            {"tool_calls": [ADD]},
        ),
        (
            f"<tool_call>{CALL.replace('1', '7')}</tool_call>",
            {"tools": TOOLS},
            {"tool_calls": [ADD]},
        ),
        (f"<tool_call>{CALL}", {"tools": TOOLS, "max_tokens": 16}, {"content": CALL[:5]}),
        ("No!", {"tools": TOOLS, "tool_choice": "required"}, {"tool_calls": [ADD]}),
        (
            "hm</think>No!",
            {"template": THINKS, "tools": TOOLS, "tool_choice": "required"},
            {"reasoning_content": "hm", "tool_calls": [ADD]},
        ),
    ],
)
def test_replies_are_split(model, wish, fields, expected):
    assert answer(model, wish, **fields) == expected


def test_a_run_of_white_space_is_not_held_back(model):
    """What the reader holds, it searches again for every token."""
    reader = planned(model, byte_tokenizer(), tools=TOOLS).reader
    shown = [delta["content"] for _ in range(300) for delta in reader.read(" ", False)]
    assert len("".join(shown)) > 250


def test_a_tokenizers_own_response_template(model):
    fields = {
        "thinking": {"open": "[T]", "close": "[/T]", "content": "text"},
        "tool_calls": {"open": "[C]", "close": "[/C]", "content": "json", "repeats": True},
        "content": {"content": "text"},
    }
    options = {"response_template": {"start_anchor": "<s>a:", "fields": fields}, "tools": TOOLS}
    message = answer(model, f"[T]hm[/T]So[C]{CALL}[/C]", **options)
    assert message == {"reasoning_content": "hm", "content": "So", "tool_calls": [ADD]}
    assert "{oops" in answer(model, "[C]{oops[/C]", **options)["content"]


def test_a_template_that_demands_alternation(model):
    demand = "{% if messages | length > 1 %}{{ raise_exception('Alternate!') }}{% endif %}"
    tokenizer = tokenizer_with(demand + TEMPLATE)
    messages = [{"role": role, "content": role} for role in ("system", "user", "user")]
    prompt = planned(model, tokenizer, messages=messages).job.tokens
    assert tokenizer.decode(prompt) == "<s>u:system\n\nuser\n\nuser</s><s>a:"


@pytest.mark.parametrize(("tools", "reminded"), [(TOOLS, [3, 5]), ([], [])])
def test_each_run_of_results_ends_with_what_to_do_next(tools, reminded):
    roles = ["user", "assistant", "tool", "tool", "assistant", "tool"]
    messages = [{"role": role, "content": f"text {i}"} for i, role in enumerate(roles)]
    texts = [each["content"] for each in results_as_text(messages, bool(tools))]
    assert all(f"text {i}" in text for i, text in enumerate(texts))
    assert [i for i, text in enumerate(texts) if "Use this result" in text] == reminded
