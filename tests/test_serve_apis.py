"""The Responses and Messages APIs, through their own SDKs and as coding agents use them."""

import json
import logging
import threading
import time

import anthropic
import openai
import pydantic
import pytest
from serving import AGENT_TEMPLATE, Script, serving
from tiny import low_bit_model, tokenizer_with

from lowbit_llm.batching.job import Job
from lowbit_llm.serve import event_stream, response_store

KEY, ORIGIN = "test-key", "http://localhost:3000"
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    CHAT: {"messages": HI},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": HI, "max_tokens": 200},
}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"type": "function", "name": "weather", "parameters": SCHEMA}
TOOL = {"name": "weather", "input_schema": SCHEMA}


def call(name="weather", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


CALLING = "<think>Hmm.</think>Wait." + call(city="Paris") + call(city="Rome")
AFTER_CALLS = f"<s>assistant:{CALLING}</s><s>tool:Sun</s><s>tool:Sun</s><s>assistant:"


@pytest.fixture(scope="module")
def http():
    settings = {"api_key": KEY, "cors": [ORIGIN], "max_length": 2000}
    with serving(low_bit_model(), 600, tokenizer_with(AGENT_TEMPLATE), **settings) as (http, _):
        http.headers["x-api-key"] = KEY
        yield http


@pytest.fixture(autouse=True)
def script(monkeypatch):
    return Script(monkeypatch)


@pytest.fixture(scope="module")
def gpt(http):
    return openai.OpenAI(base_url=f"{http.base_url}/v1", api_key=KEY, max_retries=0)


@pytest.fixture(scope="module")
def claude(http):
    return anthropic.Anthropic(base_url=str(http.base_url), api_key=KEY, max_retries=0)


def post(http, path, **fields):
    return http.post(path, json=BODIES[path.removesuffix("?beta=true")] | fields)


def events_of(response):
    assert response.status_code == 200, response.text
    events = [block.split("\n") for block in response.text.strip().split("\n\n")]
    parsed = [json.loads(data.removeprefix("data: ")) for _, data in events]
    assert [name for name, _ in events] == [f"event: {each['type']}" for each in parsed]
    return parsed


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_tool_loop_of_responses(gpt, script, is_stored):
    script.replies = [CALLING, "Fine."]
    fields = {"model": "any", "tools": [FUNCTION], "store": is_stored}
    with gpt.responses.stream(input=HI, instructions="Be brief.", **fields) as stream:
        events, first = list(stream), stream.get_final_response()
    assert [each.sequence_number for each in events] == list(range(len(events)))
    thought, text, *calls = first.output
    assert (thought.content[0].text, first.output_text) == ("Hmm.", "Wait.")
    assert [json.loads(each.arguments)["city"] for each in calls] == ["Paris", "Rome"]
    assert 4 <= first.usage.output_tokens_details.reasoning_tokens < 20 < first.usage.output_tokens
    results = [
        {"type": "function_call_output", "call_id": each.call_id, "output": "Sun"} for each in calls
    ]
    earlier = {"previous_response_id": first.id} if is_stored else {}
    items = results if is_stored else [*HI, *first.output, *results]
    second = gpt.responses.create(input=items, **fields, **earlier)
    assert (second.output_text, second.status) == ("Fine.", "completed")
    assert script.prompts[1].endswith("</tools><s>user:Hi</s>" + AFTER_CALLS)
    counted = gpt.responses.input_tokens.count(input=items, tools=[FUNCTION], **earlier)
    assert counted.input_tokens == second.usage.input_tokens


@pytest.mark.parametrize("summary", [None, "auto"])
def test_every_event_fits_openais_own_types(http, script, summary):
    script.replies = [CALLING]
    fields = {"tools": [FUNCTION], "reasoning": {"summary": summary}, "top_logprobs": 1}
    events = events_of(post(http, RESPONSES, stream=True, **fields))
    adapter = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
    for event in events:
        adapter.validate_python(event)
    kind = "response.reasoning_summary_text.delta" if summary else "response.reasoning_text.delta"
    assert "".join(each["delta"] for each in events if each["type"] == kind) == "Hmm."
    done = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert "".join(each["token"] for each in done[1]["content"][0]["logprobs"]) == "Wait."


def test_stored_responses_are_found_deleted_and_limited(gpt, script, monkeypatch):
    def create(text="Hi", **fields):
        return gpt.responses.create(model="", input=text, **fields)

    first = create()
    assert gpt.responses.retrieve(first.id) == first
    create([*HI, {"type": "item_reference", "id": first.output[0].id}, *HI])
    second = create(previous_response_id=first.id)
    assert script.prompts[1] == script.prompts[2] and "assistant:OK" in script.prompts[1]
    gpt.responses.delete(first.id)
    create(previous_response_id=second.id)
    assert script.prompts[3].count("assistant:OK") == 2
    for id in first.id, create(store=False).id:
        with pytest.raises(openai.NotFoundError):
            gpt.responses.retrieve(id)
    for limit in "MOST_RESPONSES", "MOST_BYTES":
        with monkeypatch.context() as patch:
            patch.setattr(response_store, limit, 1)
            old, new = create(), create()
        assert gpt.responses.retrieve(new.id)
        with pytest.raises(openai.BadRequestError) as refusal:
            create(previous_response_id=old.id)
        assert refusal.value.code == "previous_response_not_found"


def test_a_cut_response_is_incomplete_and_a_schema_holds(gpt, script):
    class Place(pydantic.BaseModel):
        city: str

    script.replies = ["Too long", '{"city": "Rome"}', "No JSON"]
    cut = gpt.responses.create(model="", input="Hi", max_output_tokens=3)
    assert (cut.status, cut.output[0].status, cut.output_text) == ("incomplete",) * 2 + ("Too",)
    assert gpt.responses.parse(model="", input="Hi", text_format=Place).output_parsed.city == "Rome"
    text = {"format": {"type": "json_object"}}
    forced = gpt.responses.create(
        model="", input="Hi", text=text, max_output_tokens=3, temperature=0
    )
    assert forced.output_text.lstrip().startswith("{")


def test_what_codex_sends(http, script):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    group = {"type": "namespace", "name": "mcp__maps", "description": "Maps", "tools": [FUNCTION]}
    body = {
        "model": "gpt-5.5",
        "instructions": "You are Codex.",
        "input": [message("developer", "Rules"), message("user", "cwd"), message("user", "Hi")],
        "tools": [
            {"type": "custom", "name": "apply_patch", "description": "Edit", "format": grammar},
            group,
            {"type": "tool_search", "execution": "client", "description": "", "parameters": SCHEMA},
            {"type": "web_search", "external_web_access": False},
            {"type": "image_generation", "output_format": "png"},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "medium", "summary": "auto", "context": "all_turns"},
        "store": False,
        "stream": True,
        "stream_options": {"reasoning_summary_delivery": "sequential_cutoff"},
        "include": ["reasoning.encrypted_content"],
        "service_tier": "priority",
        "prompt_cache_key": "1",
        "text": {"verbosity": "low"},
        "client_metadata": {"x-codex-installation-id": "1"},
    }
    calls = call("apply_patch", input="A\nB") + call("mcp__maps__weather", city="Rome")
    script.replies = [reply := "<think>Hmm.</think>" + calls + call("tool_search", city="x")]
    output = events_of(http.post(RESPONSES, json=body))[-1]["response"]["output"]
    _, patch, weather, search = output
    assert (patch["type"], patch["input"]) == ("custom_tool_call", "A\nB")
    assert (weather["namespace"], weather["name"]) == ("mcp__maps", "weather")
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"city": "x"})
    assert "<s>system:You are Codex.\n\nRules</s>" in script.prompts[0]
    assert "start: PATCH" in script.prompts[0] and "web_search" not in script.prompts[0]
    body["input"] += [item | {"encrypted_content": None, "phase": "commentary"} for item in output]
    body["input"] += [
        {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "Done"},
        {"type": "function_call_output", "call_id": weather["call_id"], "output": "Sun"},
        {"type": "tool_search_output", "call_id": search["call_id"], "tools": [FUNCTION]},
    ]
    script.replies = [call(city="Oslo")]
    [found] = events_of(http.post(RESPONSES, json=body))[-1]["response"]["output"]
    assert found["name"] == "weather" and f"{reply}</s><s>tool:Done" in script.prompts[1]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_of_messages(claude, script, stream):
    def reply_to(messages):
        if not stream:
            return claude.messages.create(max_tokens=300, messages=messages, **fields)
        with claude.messages.stream(max_tokens=300, messages=messages, **fields) as events:
            return events.get_final_message()

    fields, script.replies = {"model": "any", "system": "Be brief.", "tools": [TOOL]}, [CALLING]
    thought, text, *calls = (first := reply_to(HI)).content
    assert (thought.thinking, text.text, first.stop_reason) == ("Hmm.", "Wait.", "tool_use")
    assert thought.signature and [each.input["city"] for each in calls] == ["Paris", "Rome"]
    results = [{"type": "tool_result", "tool_use_id": each.id, "content": "Sun"} for each in calls]
    messages = [*HI, {"role": "assistant", "content": first.content}]
    second = reply_to(messages := [*messages, {"role": "user", "content": results}])
    assert (second.content[0].text, second.stop_reason) == ("OK", "end_turn")
    assert script.prompts[1].endswith("<s>system:Be brief.</s><s>user:Hi</s>" + AFTER_CALLS)
    counted, usage = claude.messages.count_tokens(messages=messages, **fields), second.usage
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    assert usage.cache_read_input_tokens > usage.input_tokens and usage.output_tokens == 3


def test_anthropics_tool_runner_goes_on_without_its_thread(claude, script):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        return "Sun"

    script.replies = [CALLING, "Fine."]
    fields = {"model": "any", "max_tokens": 300, "messages": HI, "tools": [weather], "stream": True}
    assert claude.beta.messages.tool_runner(**fields).until_done().content[0].text == "Fine."
    assert script.prompts[1].endswith(AFTER_CALLS)


@pytest.mark.parametrize(
    ("fields", "text", "reason", "stop"),
    [
        ({"stop_sequences": ["x", "two"]}, "One ", "stop_sequence", "two"),
        ({"max_tokens": 3}, "One", "max_tokens", None),
        ({"system": "a" * 1968}, "One", "model_context_window_exceeded", None),
    ],
)
def test_why_a_message_ends(http, script, fields, text, reason, stop):
    script.replies = ["One two three"]
    message = anthropic.types.Message.model_validate(post(http, MESSAGES, **fields).json())
    assert (message.content[0].text, message.stop_reason) == (text, reason)
    assert message.stop_sequence == stop


def test_what_claude_code_sends(http, script):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral", "ttl": "1h"}}

    def turn(thought, id):
        use = {"type": "tool_use", "id": id, "name": "weather", "input": {}, "caller": {}}
        result = {"type": "tool_result", "tool_use_id": id, "content": "No", "is_error": True}
        thinking = {"type": "thinking", "thinking": thought, "signature": "x"}
        return [
            {"role": "assistant", "content": [thinking, use]},
            {"role": "user", "content": [result, text("Go on")]},
        ]

    def prompt(keep):
        body["context_management"] = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
        assert events_of(post(http, f"{MESSAGES}?beta=true", **body))[-1]["type"] == "message_stop"
        return script.prompts[-1].partition("</tools>")[2]

    schema = SCHEMA | {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    body = {
        "model": "claude-opus-4-8",
        "max_tokens": 64000,
        "stream": True,
        "system": [
            text("x-anthropic-billing-header: cc_version=2.1; cch=1;"),
            text("A"),
            text("B"),
        ],
        "messages": [
            *HI,
            {"role": "system", "content": "Skills"},
            *turn("1", "a"),
            *turn("2", "b"),
        ],
        "tools": [TOOL | {"input_schema": schema, "defer_loading": True}],
        "metadata": {"user_id": "{}"},
        "thinking": {"type": "adaptive", "display": "summarized"},
        "output_config": {"effort": "xhigh"},
    }
    whole = prompt("all")
    assert whole.startswith("<s>system:A\n\nB</s><s>user:Hi</s><s>user:Skills</s>")
    assert whole.endswith("<s>tool:Error:\nNo</s><s>user:Go on</s><s>assistant:")
    cleared = prompt({"type": "thinking_turns", "value": 1})
    assert cleared == whole.replace("<think>1</think>", "") != whole


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (
            CHAT,
            {"tools": [{"type": "function", "function": {"name": n}} for n in ("f", "weather")]},
        ),
        (RESPONSES, {"tools": [FUNCTION, FUNCTION | {"name": "f"}]}),
        (MESSAGES, {"tools": [TOOL, TOOL | {"name": "f"}]}),
    ],
)
def test_each_api_chooses_its_tools(http, script, path, fields):
    named = {"type": "function", "function": {"name": "f"}}
    choice = {
        CHAT: {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}},
        RESPONSES: {"type": "function", "name": "f"},
        MESSAGES: {"type": "tool", "name": "f"},
    }
    script.replies = ["?" + (call("f") if path == CHAT else call("f", city="A"))[1:]]
    response = post(http, path, tool_choice=choice[path], temperature=0, **fields)
    assert '"name":"f"' in response.text and "weather" not in script.prompts[0]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"continue_final_message": True, "add_generation_prompt": False}),
        (RESPONSES, {"continue_final_message": True}),
        (MESSAGES, {}),
    ],
)
def test_a_final_message_is_continued(http, script, path, fields):
    messages = [*HI, {"role": "assistant", "content": "It is "}]
    fields = fields | {"input" if path == RESPONSES else "messages": messages}
    assert '"OK"' in post(http, path, **fields).text
    post(http, path, **fields | {"continue_final_message": False, "add_generation_prompt": None})
    assert script.prompts[0] == "<s>user:Hi</s><s>assistant:It is "
    assert script.prompts[1] == script.prompts[0] + "</s><s>assistant:"


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (RESPONSES, {"input": []}, "input"),
        (RESPONSES, {"input": [{"type": ["message"]}]}, "input.0"),
        (RESPONSES, {"input": [{"type": "compaction"}]}, "compaction"),
        (RESPONSES, {"input": [{"id": "msg_1"}]}, "msg_1"),
        (RESPONSES, {"input": user({"type": "input_file", "file_id": "1"})}, "input_file"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"conversation": "c"}, "conversation"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "web_search"),
        (RESPONSES, {"tools": [FUNCTION, {"type": "mcp"}]}, "mcp"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format"),
        (RESPONSES, {"input": "a" * 2100, "truncation": "auto"}, "truncation"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "web_search"),
        (MESSAGES, {"tool_choice": {"type": "tool"}}, "tool_choice"),
        (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact"}]}}, "context_management"),
        (MESSAGES, {"messages": user({"type": "thinking"})}, "thinking block"),
        (MESSAGES, {"messages": user({"type": "document", "source": {"type": "url"}})}, "document"),
        (MESSAGES, {"continue_final_message": True}, "can be continued"),
        *[(path, {"temprature": 0}, "temprature") for path in BODIES],
        (CHAT, {"messages": [{"role": "user", "content": "a" * 2100}]}, "prompt is too long: 2118"),
        (RESPONSES, {"input": "a" * 99_000, "stream": True}, "maximum context length is 2000"),
        (MESSAGES, {"system": "a" * 2100}, "tokens > 1999 maximum"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_api_refuses_by_name_in_its_own_shape(http, path, fields, named):
    response = post(http, path, **fields)
    body = response.json()
    assert response.status_code == 400 and named in body["error"]["message"]
    assert body["error"]["type"] == "invalid_request_error"
    assert body.get("type") == ("error" if path == MESSAGES else None)


def test_either_header_carries_the_key(http, claude):
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        claude.with_options(api_key="wrong").messages.count_tokens(model="", messages=HI)
    for path in *BODIES, "/tokenize":
        assert http.post(path, json={}, headers={"x-api-key": ""}).status_code == 401
    both = {"x-api-key": "other", "authorization": f"Bearer {KEY}"}
    assert http.post(MESSAGES, json=BODIES[MESSAGES], headers=both).status_code == 200
    assert http.post(f"{MESSAGES}/batches").json()["error"]["type"] == "not_found_error"


def test_a_failure_ends_each_stream_in_its_own_way(http, monkeypatch):
    monkeypatch.setattr(Job, "choose", lambda *_: 1 / 0)
    failed = events_of(post(http, RESPONSES, stream=True))[-1]
    assert (failed["type"], failed["response"]["error"]["code"]) == (
        "response.failed",
        "server_error",
    )
    assert events_of(post(http, MESSAGES, stream=True))[-1]["error"]["type"] == "api_error"
    assert post(http, MESSAGES).json()["error"]["type"] == "api_error"


@pytest.mark.parametrize(
    ("path", "sign"),
    [(CHAT, ": ping"), (RESPONSES, "event: response.in_progress"), (MESSAGES, "event: ping")],
)
def test_a_silent_stream_gives_signs_of_life(http, monkeypatch, path, sign):
    may_go_on, scripted = threading.Event(), Job.choose
    monkeypatch.setattr(event_stream, "_SILENT_SECONDS", 0.01)
    monkeypatch.setattr(Job, "choose", lambda *given: may_go_on.wait(20) and scripted(*given))
    with http.stream("POST", path, json=BODIES[path] | {"stream": True}) as response:
        lines = []
        for line in response.iter_lines():
            lines.append(line)
            if lines.count(sign) == 3:
                may_go_on.set()
    assert may_go_on.is_set() and any('"K"' in line for line in lines)


def test_only_the_named_origins_may_call_from_a_browser(http):
    def preflight(origin):
        asked = {"access-control-request-method": "POST", "access-control-request-headers": "x-a"}
        return http.options(MESSAGES, headers=asked | {"origin": origin, "x-api-key": ""})

    allowed = "access-control-allow-origin"
    assert preflight(ORIGIN).status_code == 200
    assert allowed not in preflight("http://localhost:1").headers
    assert http.post(CHAT, headers={"origin": ORIGIN, "x-api-key": ""}).headers[allowed] == ORIGIN


def test_each_request_has_a_line_without_its_prompt(http, caplog):
    caplog.set_level(logging.INFO, "lowbit_llm.serve.requests")
    http.get("/health")
    post(http, RESPONSES, input="Secret", stream=True)
    http.get("/a%0Ab")
    deadline = time.monotonic() + 60
    while "/a%0Ab 404" not in caplog.text:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    [line] = [each for each in caplog.messages if "POST /v1/responses 200" in each]
    assert "model=tiny prompt=24 " in line and "generated=3 " in line and "finish=stop" in line
    assert not any(word in caplog.text for word in ("Secret", KEY, "/health"))
