"""The official clients against a real server process."""

import json
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anthropic
import httpx
import jsonschema
import openai
import pydantic
import pytest
import torch

from lowbit_llm.cli.serve import listen

KEY = "test-key"
HELLO = [{"role": "user", "content": "Name three colours."}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city",
        "parameters": {
            "type": "object",
            "properties": {"city": {"$ref": "#/$defs/city"}},
            "required": ["city"],
            "additionalProperties": False,
            "$defs": {"city": {"enum": ["Paris", "北京"]}},
        },
    },
}
ENDLESS = {"prompt": "Once", "max_tokens": 900, "ignore_eos": True}


@contextmanager
def serving(folder, *flags):
    command = [sys.executable, "-m", "lowbit_llm", "serve", folder, *flags, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if "Serving at" in line)
            address = re.search(r"http://127\.0\.0\.1:\d+", line)[0]
            headers = {"Authorization": f"Bearer {KEY}"}
            with httpx.Client(base_url=address, headers=headers, timeout=120) as http:
                assert http.get("/health").json() == {"status": "ok"}
                yield http, process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def http(smol_folder):
    flags = "--api-key", KEY, "--max-length", "1000", "--max-body", "100KB"
    with serving(smol_folder, *flags) as (http, process):
        yield http
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
        assert re.search(r"127\.0\.0\.1 (GET|POST) /\S+ \d{3} ", process.stderr.read())


@pytest.fixture
def client(http):
    return openai.OpenAI(base_url=f"{http.base_url}/v1", api_key=KEY, max_retries=0)


def ask(client, messages=HELLO, **options):
    options = {"max_tokens": 16, "temperature": 0} | options
    return client.chat.completions.create(model="any name", messages=messages, **options)


def metric(http, name):
    found = re.search(rf"^lowbit_{re.escape(name)} (.*)", http.get("/metrics").text, re.M)
    return float(found[1]) if found else 0


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_whole_and_streamed_replies_are_the_models(client, smol, smol_tokenizer):
    expected = smol.chat(smol_tokenizer, HELLO[0]["content"], max_new_tokens=16)[0]
    whole = ask(client)
    assert whole.choices[0].message.content == expected
    options = {"stream_options": {"include_usage": True}, "extra_body": {"return_progress": True}}
    *chunks, last = ask(client, stream=True, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    total = whole.usage.prompt_tokens
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == total - 1
    progress = [chunk.prompt_progress for chunk in chunks if hasattr(chunk, "prompt_progress")]
    assert [each["processed"] for each in progress] == [total - 1, total]
    assert client.models.list().data[0].max_model_len == 1000


def test_a_seeded_reply_is_the_same_among_fifteen_others(client):
    def reply(seed):
        messages = [{"role": "user", "content": f"Tell a story about {seed} owls."}]
        return ask(client, messages, temperature=0.9, seed=seed).choices[0].message.content

    cold = reply(3)
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(reply, range(16)))
    assert replies[3] == cold and len(set(replies)) > 8


def test_sampling_fields_match_generate(client, smol, smol_tokenizer):
    ids = torch.tensor([smol_tokenizer.encode("The sea")])
    extra = {"top_k": 30, "min_p": 0.05, "repetition_penalty": 1.3}
    options = {"temperature": 1.2, "top_p": 0.9}
    result = client.completions.create(
        model="", prompt="The sea", max_tokens=12, seed=7, n=2, extra_body=extra, **options
    )
    for choice in result.choices:
        torch.manual_seed(7 + choice.index)
        expected = smol.generate(ids, do_sample=True, max_new_tokens=12, **options, **extra)
        assert "The sea" + choice.text == smol_tokenizer.decode(expected[0])
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (2, 24)


def test_logprobs_bias_penalties_stop_and_echo(client, smol, smol_tokenizer):
    def complete(**options):
        options = {"prompt": "1, 2, 3,", "max_tokens": 6, "temperature": 0} | options
        return client.completions.create(model="", **options).choices[0]

    expected = smol(torch.tensor([smol_tokenizer.encode("1, 2, 3,")])).logits[0, -1].log_softmax(-1)
    scored = complete(logprobs=3)
    assert "".join(scored.logprobs.tokens) == scored.text == " 4, 5,"
    assert list(scored.logprobs.top_logprobs[0].values()) == expected.topk(3).values.tolist()
    assert complete(logit_bias={smol_tokenizer.encode("z")[0]: 100}).text == "zzzzzz"
    assert complete(stop=[", 5"], echo=True).text == "1, 2, 3, 4"
    assert complete(stop="5").finish_reason == "stop"
    assert complete(frequency_penalty=2, presence_penalty=2, max_tokens=20).text.count(",") < 5
    entries = ask(client, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    text = bytes(byte for entry in entries for byte in entry.bytes).decode()
    assert text == ask(client).choices[0].message.content and len(entries[0].top_logprobs) == 2


def test_parts_and_two_user_messages(client):
    parts = [{"role": "user", "content": [{"type": "text", "text": HELLO[0]["content"]}]}]
    assert ask(client, parts).choices[0].message == ask(client).choices[0].message
    assert ask(client, HELLO * 2, max_tokens=None, max_completion_tokens=3).usage.completion_tokens


def test_json_schema(client):
    class Colour(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=12)
        brightness: int = pydantic.Field(ge=0, le=9)

    for seed in range(3):
        result = client.chat.completions.parse(
            model="", messages=HELLO, response_format=Colour, seed=seed, max_tokens=100
        )
        assert isinstance(result.choices[0].message.parsed, Colour)


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call_and_its_result(client, stream):
    messages = [{"role": "user", "content": "How is the weather in Paris?"}]
    options = {"model": "", "messages": messages, "tools": [WEATHER], "max_tokens": 60}
    if stream:
        options["parallel_tool_calls"] = False
        with client.chat.completions.stream(**options, tool_choice="required") as events:
            [choice] = events.current_completion_snapshot.choices if list(events) else []
    else:
        named = {"type": "function", "function": {"name": "get_weather"}}
        [choice] = client.chat.completions.create(**options, tool_choice=named).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["function"]["parameters"])
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    assert ask(client, messages, tools=[WEATHER], tool_choice="none").choices[0].message.content


def test_a_streamed_tool_loop_of_responses(client):
    """The model is too small to call a tool by itself, here and below."""
    options = {"model": "", "tools": [{"type": "function", **WEATHER["function"]}]}
    options |= {"temperature": 0, "max_output_tokens": 60}
    with client.responses.stream(input="Paris?", tool_choice="required", **options) as stream:
        first = stream.get_final_response()
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "Sunny"}
    options |= {"previous_response_id": first.id, "tool_choice": "none", "max_output_tokens": 8}
    with client.responses.stream(input=[result], **options) as stream:
        assert any(event.type == "response.output_text.delta" for event in stream)


def test_a_streamed_tool_loop_of_messages(http):
    def reply(choice, max_tokens):
        options = {"tool_choice": {"type": choice}, "extra_body": {"temperature": 0}}
        with client.messages.stream(
            model="", messages=messages, tools=tools, max_tokens=max_tokens, **options
        ) as stream:
            return stream.get_final_message()

    client = anthropic.Anthropic(base_url=str(http.base_url), api_key=KEY, max_retries=0)
    tools = [{"name": "get_weather", "input_schema": WEATHER["function"]["parameters"]}]
    messages = [{"role": "user", "content": "Paris?"}]
    [call] = reply("any", 60).content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}
    messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    assert reply("none", 8).content[0].text


@pytest.mark.parametrize(
    "change",
    [
        {"messages": []},
        {"messages": [{"role": "wizard", "content": "Hi"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
        {"messages": [{"role": "user", "content": "word " * 2000}]},
        {"temperature": -1},
        {"temperature": "hot"},
        {"n": 1000},
        {"max_tokens": 0},
        {"max_tokens": 5, "max_completion_tokens": 6},
        {"stop": [""]},
        {"logit_bias": {"9999999": 1}},
        {"logit_bias": {"x": 1}},
        {"top_logprobs": 2},
        {"modalities": ["audio"]},
        {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
        {"lookahead": -3},
        {"tool_choice": "required"},
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "what"}}}},
        b"",
        b"[1]",
        b'{"messages": ' + b"[" * 5000,
        b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
        b'{"messages": [{"role": "user", "content": "\xff"}]}',
        b'{"messages": [{"role": "user", "content": "Hi"}], "top_p": NaN}',
    ],
    ids=lambda change: str(change)[:50],
)
def test_bad_requests_get_400_in_openais_shape(http, change):
    body = change if isinstance(change, bytes) else json.dumps({"messages": HELLO} | change)
    response = http.post("/v1/chat/completions", content=body)
    assert response.status_code == 400
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}


def test_key_size_and_unknown_routes(http):
    for path in ("/v1/models", "/metrics"):
        assert http.get(path, headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert http.get("/health", headers={"Authorization": ""}).status_code == 200
    for body in (b" " * 200_000, iter([b" " * 60_000] * 2)):
        assert http.post("/v1/completions", content=body).status_code == 413
    assert http.post("/v1/completions", json={"prompt": [-1]}).status_code == 400
    assert "error" in http.get("/v1/embeddings").json()


def test_connections_send_without_delay():
    with (
        listen("127.0.0.1", 0) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as connection,
    ):
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels(http, stream):
    name = 'replies_total{reason="cancelled"}'
    before = metric(http, name)
    if stream:
        with http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
            next(response.iter_lines())
    else:
        with pytest.raises(httpx.ReadTimeout):
            http.post("/v1/completions", json=ENDLESS, timeout=0.2)
    wait_for(lambda: metric(http, name) == before + 1 and not metric(http, "replies_running"))
