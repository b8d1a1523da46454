"""Chat and generate_many have the server's tools, formats, seeds and stops."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel
from syntax_templates import QUESTION, dialect_for, tiny_model

from lowbit_llm import Chat, generate_many
from lowbit_llm.chat import reply_plan


def switch(state: Literal["on", "off"]):
    """Switches the light.

    Args:
        state: The new state.
    """


class Colour(BaseModel, extra="forbid"):
    name: Literal["red", "blue"]


def reciting(text, family="Qwen XML"):
    """A tokenizer, and options with which the model writes `text` after any prompt."""
    tokenizer = dialect_for(family).tokenizer
    ids, end = [*tokenizer.encode(text), tokenizer.eos_token_id], tokenizer.encode("<s>a:")
    biases = [[(end + ids)[: len(end) + i + 1], 100.0] for i in range(len(ids))]
    return tokenizer, {"sequence_bias": biases, "max_new_tokens": 120}


def many(tokenizer, prompts, **options):
    return generate_many(tiny_model(), tokenizer, prompts, progress=False, **options)


CALL = (
    "<tool_call>\n<function=switch>\n<parameter=state>\non\n</parameter>\n</function>\n</tool_call>"
)
SWITCH_ON = {"name": "switch", "arguments": {"state": "on"}}


def test_a_tool_loop_in_a_chat_that_is_saved_on_the_way(tmp_path):
    tokenizer, options = reciting(f"<think>Dark.</think>Sure.{CALL}")
    chat, deltas = Chat(tiny_model(), tokenizer, tools=[switch]), []
    assert chat.send("Light!", on_delta=deltas.append, **options) == "Sure."
    reply = chat.history[-1]
    assert [call["function"] for call in reply["tool_calls"]] == [SWITCH_ON]
    assert (reply["reasoning_content"], chat.stats[-1].finish_reason) == ("Dark.", "tool_calls")
    assert deltas[0] == {"reasoning_content": "D"} and "tool_calls" in deltas[-1]
    chat.save(tmp_path / "chat")
    chat = Chat.load(tmp_path / "chat", tiny_model(), tokenizer)
    assert "".join(chat.stream("ok", role="tool", **reciting("Done.")[1])) == "Done."
    assert chat.stats[-1].reused_tokens >= len("Switches the light.")


def test_generate_many_gives_calls_and_reasoning():
    tokenizer, options = reciting(f"<think>Dark.</think>{CALL}{CALL}")
    [result] = many(tokenizer, [QUESTION], tools=[switch], parallel_tool_calls=False, **options)
    assert (result.text, result.reasoning_content, result.finish_reason) == (
        "",
        "Dark.",
        "tool_calls",
    )
    assert [call["function"] for call in result.tool_calls] == [SWITCH_ON]


def test_a_format_and_a_seed():
    tokenizer = dialect_for("Qwen XML").tokenizer
    options = {"response_format": Colour, "temperature": 5.0, "max_new_tokens": 40}
    chats = [Chat(tiny_model(), tokenizer, seed=seed, **options).send("Hi") for seed in range(6)]
    results = many(tokenizer, [QUESTION] * 6 + ["Once"], seed=range(7), **options)
    assert [result.text for result in results[:6]] == chats
    assert {json.loads(result.text)["name"] for result in results} == {"red", "blue"}


def test_a_stop_ends_the_answer_and_the_decoding():
    tokenizer, options = reciting("<think>a;b</think>c;defgh")
    chat = Chat(tiny_model(), tokenizer, stop=";", **options)
    assert chat.send("Hi") == "c" and chat.stats[-1].new_tokens == 7
    results = many(tokenizer, [QUESTION, "<s>a:"], stop=[";"], **options)
    assert [result.text for result in results] == ["c", "a"]


def test_reasoning_in_plain_tags_stays_in_the_text_unless_it_is_asked_for():
    tokenizer, options = reciting(text := "<think>a</think>b", "JSON in tags")
    assert Chat(tiny_model(), tokenizer, **options).send("Hi") == text
    assert Chat(tiny_model(), tokenizer, separate_reasoning=True, **options).send("Hi") == "b"
    tokenizer, options = reciting("<|channel>thought\na<channel|>b", "Gemma 4")
    assert Chat(tiny_model(), tokenizer, **options).send("Hi") == "b"


def test_only_grammars_need_llguidance(monkeypatch):
    monkeypatch.setattr(reply_plan, "find_spec", lambda name: None)
    tokenizer, options = reciting(f"<tool_call>{json.dumps(SWITCH_ON)}</tool_call>", "JSON in tags")
    [result] = many(tokenizer, [QUESTION], tools=[switch], **options)
    assert result.tool_calls[0]["function"] == SWITCH_ON
    with pytest.raises(ImportError, match="pip install llguidance"):
        many(tokenizer, [QUESTION], response_format=Colour)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop": [""]}, "none empty"),
        ({"tools": [{"description": "?"}]}, r"tools\[0\]"),
        ({"tools": [switch], "tool_choice": "dim"}, "not in tools"),
        ({"response_format": "json"}, "dict or a pydantic model"),
        ({"stop": "a", "num_beams": 2}, "Beams"),
        ({"seed": "1"}, "integer"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Chat(tiny_model(), dialect_for("GLM").tokenizer).send("Hi", **options)
