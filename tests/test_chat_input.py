"""What a chat is given reaches the model, or the user is told."""

import copy

import pytest
import torch
from tiny import TEMPLATE, low_bit_model

from lowbit_llm import Chat, generate_many
from lowbit_llm.batching.job import Listener
from lowbit_llm.chat.dialect import Dialect
from lowbit_llm.serve.planner import Planner
from lowbit_llm.serve.protocol import ChatRequest, CompletionRequest

PLAIN = {"max_new_tokens": 8, "suppress_tokens": list(range(94, 264))}
HI = [{"role": "user", "content": "hi"}]
PARTS_ONLY = TEMPLATE.replace(
    "{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def model():
    return low_bit_model()


@pytest.fixture
def reply(model, tokenizer):
    def ask(history=None, **options):
        torch.manual_seed(0)
        return model.chat(tokenizer, "hi", history, **PLAIN | options)[0]

    return ask


def prompt(tokenizer, messages, **arguments):
    return tokenizer.decode(Dialect(tokenizer).prompt_ids(messages, arguments))


@pytest.mark.parametrize(
    "options",
    [{"temperature": 2}, {"top_p": 0.9}, {"top_k": 9}, {"min_p": 0.01}, {"typical_p": 0.9}],
    ids=str,
)
def test_a_sampling_option_samples(model, tokenizer, reply, options):
    greedy = reply()
    assert reply(**options) == reply(**options, do_sample=True) != greedy
    assert generate_many(model, tokenizer, [HI], seed=0, **PLAIN, **options)[0].text != greedy
    with pytest.warns(UserWarning, match=f"{min(options)} will have no effect"):
        assert reply(**options, do_sample=False) == greedy


def test_one_turn_of_a_sampling_chat_can_be_greedy(model, tokenizer, reply):
    assert Chat(model, tokenizer, temperature=2.0, **PLAIN).send("hi", do_sample=False) == reply()


def test_a_temperature_of_0_is_greedy(model, reply, monkeypatch):
    greedy = reply()
    monkeypatch.setattr(model.generation_config, "do_sample", True)
    assert reply(temperature=0, top_p=0.9) == reply(do_sample=False, temperature=1.0) == greedy


@pytest.mark.parametrize(
    "options",
    [{"output_scores": True}, {"return_dict_in_generate": True}, {"length_penalty": 2.0}],
    ids=str,
)
def test_an_option_without_effect_is_named(reply, options):
    with pytest.warns(UserWarning, match=f"{min(options)} will have no effect"):
        assert reply(**options) == reply()


def test_max_length_holds_beside_max_new_tokens(reply):
    assert reply(max_length=12) == reply()[:3]


def test_beams_report_progress(reply):
    seen = []
    reply(num_beams=2, on_progress=seen.append)
    assert [progress.fraction for progress in seen] == [0, 1]


@pytest.mark.parametrize("word", ["role", "content", "m"])
def test_a_word_of_the_template_is_not_an_option(reply, model, tokenizer, word):
    with pytest.raises(TypeError, match=f"{word} is neither"):
        generate_many(model, tokenizer, [HI], **{word: "x"})


@pytest.mark.parametrize(
    "fields, name",
    [
        ({"content": [{"type": "text", "text": "a"}, {"type": "image"}]}, "'image'"),
        ({"content": [{"type": "input_audio", "input_audio": {}}]}, "'input_audio'"),
        ({"content": [{"video": "a.mp4"}]}, "'video'"),
        ({"content": [{"type": "text", "value": "a"}]}, '"text"'),
        ({"content": [torch.ones(2)]}, "Tensor"),
        ({"images": ["a.png"]}, '"images"'),
    ],
)
def test_what_is_not_text_is_refused_by_name(reply, fields, name):
    with pytest.raises(ValueError, match=rf"history\[0\] has .*{name}.*only text"):
        reply([HI[0] | fields])


@pytest.mark.parametrize(
    "template",
    [TEMPLATE, PARTS_ONLY, TEMPLATE.replace("content", "content + ''")],
    ids=["printed", "parts", "added"],
)
def test_strings_and_text_parts_reach_any_template(tokenizer, template):
    for content in ("hi", [{"type": "text", "text": "hi"}]):
        messages = [{"role": "user", "content": content}]
        assert prompt(tokenizer, messages, chat_template=template) == "<s>u:hi</s><s>a:"


def test_text_parts_become_lines(model, tokenizer):
    history = [{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}]
    assert "u:a\nb</s>" in prompt(tokenizer, history)
    assert Chat(model, tokenizer, history=history).undo() == "a\nb"


def test_keys_and_roles_that_the_template_drops_are_named(tokenizer):
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "clock"}], "name": None}
    messages = [*HI, call, {"role": "tool", "content": "noon", "tool_call_id": "1"}]
    with pytest.warns(UserWarning, match="'tool_calls' of the messages with the role 'assistant'"):
        prompt(tokenizer, messages)
    assert "clock" in prompt(tokenizer, messages, chat_template="{{ messages | tojson }}")
    no_system = TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    with pytest.warns(UserWarning, match="'content' of the messages with the role 'system'"):
        prompt(tokenizer, [{"role": "system", "content": "a"}, *HI], chat_template=no_system)


@pytest.fixture(scope="module")
def marked(tokenizer):
    """With the special tokens 259 and 260, and the ordinary added token 261."""
    marked = copy.deepcopy(tokenizer)
    marked.add_special_tokens({"additional_special_tokens": ["<end>", "<next>"]})
    marked.add_tokens(["</answer>"])
    return marked


@pytest.mark.parametrize(
    "turn, stops",
    [
        ("{{ m.content }}<end>\n", [259]),
        ("{{ m.content }} <end></s>", [259]),
        ("<next>{{ m.content }}", [260]),
        ("{{ m.content }}{{ '</s>' if loop.last else '<end>' }}", []),
        ("{{ m.content }}</answer>", [261]),
        ("{{ m.content }}</answer></s>", []),
        ("{{ m.role }}: {{ m.content }}\n", []),
    ],
)
def test_the_end_of_a_turn_is_read_from_the_template(marked, turn, stops):
    template = "{% for m in messages %}" + turn + "{% endfor %}"
    assert Dialect(marked).stop_ids({"chat_template": template}) == [258, *stops]


def test_a_chat_ends_where_its_template_ends_a_turn(model, marked):
    options = {"max_new_tokens": 4, "sequence_bias": [[[259], 99.0]]}
    template = TEMPLATE.replace("</s>", "<end>")
    chat = Chat(model, marked, chat_template=template, **options)
    assert chat.send("hi") == "" and chat.stats[0].new_tokens == 1
    results = generate_many(model, marked, [HI, "hi"], chat_template=template, **options)
    assert [result.token_ids for result in results] == [[259], [259] * 4]


def test_the_server_ends_chats_there_and_not_texts(model, marked, monkeypatch):
    monkeypatch.setattr(marked, "chat_template", TEMPLATE.replace("</s>", "<end>"))
    planner = Planner(model, marked, 100, {})
    for request, stops in (
        (ChatRequest(messages=HI), {258, 259}),
        (CompletionRequest(prompt="hi"), {258}),
    ):
        assert planner.plan(request, Listener())[0].job.decoding.stop_ids == stops
