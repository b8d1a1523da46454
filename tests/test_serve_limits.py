"""No client harms another, or the server. It runs in this process, on a tiny model."""

import json
import signal
import socket
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from serving import serving
from tiny import byte_tokenizer, low_bit_model

from lowbit_llm.batching.job import Job, Listener
from lowbit_llm.generation.runner import ProgramRunner
from lowbit_llm.serve import connections
from lowbit_llm.serve.planner import Planner
from lowbit_llm.serve.protocol import ApiError, ChatRequest, CompletionRequest, parse
from lowbit_llm.syntax import grammar

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
ENDLESS = {"prompt": "Once", "ignore_eos": True, "stream": True}
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"


@pytest.fixture(scope="module")
def model():
    return low_bit_model(use_cache=False)  # as training leaves a checkpoint


@pytest.fixture(scope="module")
def http(model):
    with serving(model) as (http, _):
        yield http


@pytest.fixture
def quick_checks(monkeypatch):
    monkeypatch.setattr(connections, "_CHECK_SECONDS", 0.01)


def raw_client(http, sent):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect((http.base_url.host, http.base_url.port))
    client.sendall(sent)
    return client


def with_schema(schema, type="json_schema"):
    return HELLO | {"response_format": {"type": type, "json_schema": {"schema": schema}}}


def with_tool(schema):
    return HELLO | {
        "tools": [
            {"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}
        ]
    }


def chain(length, names="a", beside=None):
    def link(index):
        return {"$ref": f"#/$defs/{index}"} | (beside or {})

    parts = {
        str(i): {"type": "object", "properties": dict.fromkeys(names, link(i + 1))}
        for i in range(length)
    }
    return {"$defs": parts | {str(length): {"type": "object"}}} | link(0)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (with_schema(chain(4000)), "response_format cannot be enforced: it needs more"),
        (with_tool(chain(60, "ab", {"type": "object"})), "cannot be enforced: it needs more"),
        (with_tool({"properties": {"a": {"const": "x" * 40_000}}}), "32000 characters at most"),
        (with_schema({"type": "integer"}, "json_object"), 'needs the type "json_schema"'),
        (HELLO | {"n": 9}, "holds 8 at most. Lower n"),
        (HELLO | {"chat_template_kwargs": {"eos_token": "x"}}, "eos_token cannot be set"),
        (HELLO | {"chat_template_kwargs": {"padding": True}}, "padding cannot be set"),
        (
            HELLO | {"reasoning_effort": "a", "chat_template_kwargs": {"reasoning_effort": "b"}},
            "differs",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_can_never_be_answered_gets_400(http, body, message):
    response = http.post(CHAT, json=body)
    assert response.status_code == 400 and message in response.json()["error"]["message"]
    assert http.post(CHAT, json=HELLO | {"n": 8}).status_code == 200


def test_a_slow_schema_delays_no_plain_request(http, monkeypatch):
    started, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(grammar, "require_affordable", lambda _: started.set() or may_end.wait(90))
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(http.post, CHAT, json=with_schema(chain(100)))
        try:
            assert started.wait(60) and http.post(CHAT, json=HELLO).status_code == 200
        finally:
            may_end.set()
        assert slow.result().status_code == 200


MANY = 10_000
BAD_ITEMS, BAD_KEYS = [1.5] * MANY, {f"k{i}": "no" for i in range(MANY)}


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": BAD_ITEMS},
        {"prompt": [BAD_ITEMS]},
        {"prompt": ["a"] * MANY},
        {"prompt": "a", "logit_bias": BAD_KEYS},
        BAD_KEYS | {"prompt": "a"},
        {"messages": [{}] * 4000},
        {"messages": [{"role": "user", "content": BAD_ITEMS}]},
        {"messages": [{"role": "user", "tool_calls": BAD_ITEMS}]},
        HELLO | {"tools": [BAD_KEYS]},
    ],
)
def test_refusing_many_bad_items_takes_little_memory(fields):
    body = json.dumps(fields).encode()
    tracemalloc.start()
    try:
        with pytest.raises(ApiError) as refusal:
            parse(CompletionRequest if "prompt" in fields else ChatRequest, body)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 40 * len(body) and "prompt: Field required" not in str(refusal.value)


@pytest.mark.parametrize("kind", [CompletionRequest, ChatRequest])
def test_a_text_that_cannot_fit_is_not_tokenized_whole(model, kind, monkeypatch):
    tokenizer, text, sizes = byte_tokenizer(), "word " * 100_000, []

    def encode_plus(text, real=tokenizer._encode_plus, **options):
        sizes.append(len(text))
        return real(text=text, **options)

    monkeypatch.setattr(tokenizer, "_encode_plus", encode_plus)
    chat = {"messages": [{"role": "user", "content": text}]}
    request = kind.model_validate(chat if kind is ChatRequest else {"prompt": text})
    with pytest.raises(ApiError) as refusal:
        Planner(model, tokenizer, 100, {}).plan(request, Listener())
    assert refusal.value.body["error"]["code"] == "context_length_exceeded"
    assert 100 < sum(sizes) < 2000


def test_penalties_count_each_replys_own_tokens(model):
    fields = {"prompt": [[5, 5], [6]], "frequency_penalty": 1.0, "presence_penalty": 0.5}
    request = CompletionRequest(**fields, temperature=0)
    logits = torch.zeros(1, 264)
    logits[0, 5], logits[0, 6] = 9.0, 6.75
    for choice in Planner(model, byte_tokenizer(), 100, {}).plan(request, Listener()):
        assert [choice.job.choose(logits) for _ in range(5)] == [5, 5, 6, 5, 5]


def test_nan_logits_fail_only_their_own_request(http, monkeypatch):
    def choose(job, logits, real=Job.choose):
        if job.tokens[0] == 7:
            raise FloatingPointError("The logits are NaN.")
        return real(job, logits)

    monkeypatch.setattr(Job, "choose", choose)
    body = ENDLESS | {"max_tokens": 200}
    with http.stream("POST", COMPLETE, json=body) as other:
        response = http.post(COMPLETE, json={"prompt": [7]})
        assert response.status_code == 500 and "NaN" in response.json()["error"]["message"]
        assert "NaN" in http.post(COMPLETE, json=body | {"prompt": [7]}).text
        assert b'"length"' in other.read()


def test_a_failing_shared_pass_shows_in_the_metrics(http, monkeypatch):
    assert http.post(CHAT, json=HELLO | {"n": 2}).status_code == 200
    assert "lowbit_shared_pass_failures 0.0" in http.get("/metrics").text
    alone = ProgramRunner.step
    monkeypatch.setattr(
        ProgramRunner,
        "step",
        lambda self, pieces, *rest: alone(self, pieces * (len(pieces) == 1), *rest),
    )
    assert http.post(COMPLETE, json={"prompt": "a", "n": 4, "max_tokens": 9}).status_code == 200
    assert "lowbit_shared_pass_failures 0.0" not in http.get("/metrics").text


@pytest.mark.parametrize("sent", [b"", HEAD[:20], HEAD % 100 + b'{"pro'])
def test_a_client_that_does_not_finish_its_request_is_dropped(http, quick_checks, sent):
    with raw_client(http, sent) as client:
        assert client.recv(1) == b""


def test_a_client_that_does_not_read_loses_its_place(http, quick_checks):
    body = json.dumps(ENDLESS | {"logprobs": 20, "n": 4}).encode()
    with raw_client(http, HEAD % len(body) + body):
        deadline = time.monotonic() + 60
        while 'replies_total{reason="cancelled"} 4.0' not in http.get("/metrics").text:
            assert time.monotonic() < deadline
            time.sleep(0.1)


def test_a_stalled_request_does_not_delay_the_end(model, quick_checks, monkeypatch):
    monkeypatch.setattr(connections, "_PATIENCE", 10**6)
    with serving(model) as (http, server), raw_client(http, HEAD % 100 + b"{") as stalled:
        assert http.get("/health").status_code == 200
        server.handle_exit(signal.SIGTERM, None)
        assert stalled.recv(1) == b""


def test_a_full_queue_refuses_and_sigterm_drains(model, monkeypatch):
    may_go_on = threading.Event()
    request = ENDLESS | {"max_tokens": 20, "logprobs": 0, "n": 8}
    with serving(model) as (http, server):
        real = Job.choose
        monkeypatch.setattr(Job, "choose", lambda *given: may_go_on.wait(60) and real(*given))
        with http.stream("POST", COMPLETE, json=request) as response:
            assert http.post(CHAT, json=HELLO).status_code == 429
            server.handle_exit(signal.SIGTERM, None)
            while server.servers[0].is_serving():
                time.sleep(0.01)
            may_go_on.set()
            assert response.read().count(b'"length"') == 8


@pytest.mark.parametrize(("drain_seconds", "signals"), [(0, 1), (600, 2)])
def test_replies_end_with_an_error_after_the_drain(model, drain_seconds, signals):
    with (
        serving(model, drain_seconds) as (http, server),
        http.stream("POST", COMPLETE, json=ENDLESS) as response,
    ):
        for _ in range(signals):
            server.handle_exit(signal.SIGINT, None)
        *_, error, done = filter(None, response.iter_lines())
        assert "shutting down" in error and done == "data: [DONE]"
