"""What a request may say: other servers' spellings, reasoning, images, and scores of prompts."""

import base64
import io
import json
import socket

import pytest
import torch
from serving import AGENT_TEMPLATE, serving
from tiny import byte_tokenizer, low_bit_model, tokenizer_with
from tiny_vision import parts, picture, vision_model

from lowbit_llm import generate_many
from lowbit_llm.batching.job import Job, Listener
from lowbit_llm.serve import conversation
from lowbit_llm.serve.fields import MOST_VALUES, ApiError, parse
from lowbit_llm.serve.planner import Planner
from lowbit_llm.serve.protocol import ChatRequest
from lowbit_llm.syntax.reader import add_deltas

HI = [{"role": "user", "content": "Hi"}]
PLAIN = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}<s>"
INTEGER = {"type": "integer"}


@pytest.fixture(scope="module")
def model():
    return low_bit_model()


@pytest.fixture(scope="module")
def http(model):
    with serving(model, max_queue=60) as (http, _):
        yield http


def chat(**fields):
    return parse(ChatRequest, json.dumps({"messages": HI} | fields).encode())


def planned(model, template, **fields):
    [choice] = Planner(model, tokenizer_with(template), 999, {}).plan(chat(**fields), Listener())
    return choice


def prompt_of(model, template, **fields):
    return byte_tokenizer().decode(planned(model, template, **fields).job.tokens)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"metadata": {"a": 1}, "store": True, "keep_alive": "5m", "cache_prompt": False}, {}),
        ({"mirostat": 0, "mirostat_tau": 5, "modalities": ["text"], "anything": None}, {}),
        ({"n_predict": -1, "seed": -1, "grammar": ""}, {}),
        ({"n_predict": 3, "max_completion_tokens": 3}, {"max_tokens": 3}),
        ({"repeat_penalty": 1.1, "n_cmpl": 2}, {"repetition_penalty": 1.1, "n": 2}),
        ({"logit_bias": [[5, 1.5], [6, False]]}, {"logit_bias": {"5": 1.5, "6": -100}}),
        (
            {"response_format": {"type": "json_object", "schema": INTEGER}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": INTEGER}}},
        ),
    ],
)
def test_other_servers_fields_mean_the_same(theirs, ours):
    assert chat(**theirs).model_dump() == chat(**ours).model_dump()


def test_whatever_an_sdk_adds_to_a_reply_is_taken_back():
    function = {"name": "f", "arguments": "{}"}
    plain = {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}
    call = {"id": "1", "index": 0, "function": function | {"parsed_arguments": {}}}
    echoed = plain | {"tool_calls": [call], "parsed": {}, "provider_specific_fields": {"a": 1}}
    echoed |= {"content": None, "refusal": None, "annotations": [], "reasoning": "Hmm."}
    assert chat(messages=[echoed]) == chat(messages=[plain | {"reasoning_content": "Hmm."}])


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"mirostat": 2}, "mirostat"),
        ({"grammar": "root ::= 1"}, "grammar"),
        ({"reasoning_format": "none"}, "reasoning_format"),
        ({"n_predict": 1, "max_tokens": 2}, "differ"),
        ({"json_schema": INTEGER, "response_format": {"type": "text"}}, "not both"),
        ({"messages": [HI[0] | {"images": ["AAAA"]}]}, "messages.0.images"),
        ({"messages": [{"role": "assistant", "audio": {"id": "1"}}]}, "messages.0.audio"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "input_audio"),
        ({"think": True, "chat_template_kwargs": {"enable_thinking": False}}, "differs"),
        ({"chat_template_kwargs": {"enable_thinkng": False}}, "enable_thinkng"),
        ({"reasoning_effort": "lots"}, "reasoning_effort"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"metadata": [0] * MOST_VALUES}, "commas"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_change_the_result_is_refused_by_name(model, fields, named):
    with pytest.raises(ApiError, match=named):
        planned(model, PLAIN, **fields)


def test_a_repetition_penalty_can_look_at_the_last_tokens_only(model):
    logits = torch.zeros(1, 264)
    logits[0, 5], logits[0, 6], logits[0, 7] = 9.0, 8.0, 7.0
    job = planned(model, PLAIN, temperature=0, repeat_penalty=2, repeat_last_n=1).job
    assert [job.choose(logits) for _ in range(4)] == [5, 6, 5, 6]


OFF = [
    {"reasoning_effort": "none"},
    {"reasoning": {"enabled": False}},
    {"think": False, "enable_thinking": False},
    {"thinking": {"type": "disabled"}, "reasoning_effort": "high"},
    {"chat_template_kwargs": {"enable_thinking": False, "preserve_thinking": True}},
]
ON = [{"reasoning_effort": "high"}, {"think": True}, {"thinking": {"type": "adaptive"}}]
ONLY_TWO = (
    "{% set e = reasoning_effort or 'none' %}"
    "{% if e not in ['none', 'high'] %}{{ raise_exception('No.') }}{% endif %}{{ e }}"
)


@pytest.mark.parametrize(
    ("ending", "off", "on"),
    [
        ("", "", ""),
        ("{{ enable_thinking }}", "False", "True"),
        ("{{ thinking }}", "False", "True"),
        ("{{ {'disabled': 0, 'enabled': 1}[thinking_mode] }}", "0", "1"),
        ("{{ 1 if thinking_mode == 'thinking' else 0 }}", "0", "1"),
        (ONLY_TWO, "none", "high"),
    ],
)
def test_every_switch_of_reasoning_reaches_every_template(model, ending, off, on):
    planner = Planner(model, tokenizer := tokenizer_with(PLAIN + ending), 99, {})
    for spellings, expected in (OFF, off), (ON, on):
        for fields in spellings:
            assert tokenizer.decode(planner.chat_tokens(chat(**fields))).endswith(f"<s>{expected}")


def test_an_effort_becomes_the_nearest_that_the_model_knows(model):
    template = PLAIN + "{{ reasoning_effort or 'medium' }}"
    for asked, given in {"none": "low", "medium": "medium", "max": "high"}.items():
        assert prompt_of(model, template, reasoning_effort=asked).endswith(given)
    assert prompt_of(model, PLAIN + ONLY_TWO, reasoning_effort="minimal").endswith("high")


@pytest.mark.parametrize(
    ("fields", "thought"),
    [({"reasoning_budget_tokens": 3}, "aaa"), ({"think": False}, ""), ({}, "a" * 16)],
)
def test_a_budget_ends_the_reasoning_of_a_model_without_a_switch(model, fields, thought):
    choice = planned(model, PLAIN + "<think>", temperature=0, max_tokens=16, **fields)
    logits = torch.zeros(1, 264)
    logits[0, byte_tokenizer().encode("a")] = 1
    while not choice.job.has_ended:
        choice.job.choose(logits)
    message = add_deltas({}, choice.reader.read(choice.job.completion.text, True))
    assert message.get("reasoning_content", "") == thought
    assert ("content" in message) == bool(fields)


def test_an_agents_history_fits_strict_and_forgetful_templates(model):
    def prompt(template):
        roles = "system", "developer", "user", "system", "user"
        messages = [{"role": role, "content": str(i)} for i, role in enumerate(roles)]
        return prompt_of(model, template, messages=messages).replace("\n\n", "+")

    forgetful = PLAIN.replace(
        "in messages", "in messages[:1] + messages | selectattr('role', 'eq', 'user') | list"
    )
    in_turns = "{% if messages | length > 2 %}{{ raise_exception('No.') }}{% endif %}" + PLAIN
    assert prompt(PLAIN).count("<s>system:") == 3
    assert prompt(forgetful) == "<s>system:0+1</s><s>user:2</s><s>user:3</s><s>user:4</s><s>"
    assert prompt(AGENT_TEMPLATE) == prompt(forgetful) + "assistant:"
    assert prompt(in_turns) == "<s>system:0+1</s><s>user:2+3+4</s><s>"


def scores_of(model, ids):
    with torch.no_grad():
        logprobs = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    return [None, *logprobs[range(len(ids) - 1), ids[1:]].tolist()]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "gpt2"])
def test_echo_scores_a_batch_of_prompts_as_the_model_does(family):
    model = low_bit_model(family)
    prompts = [[7], list(range(200)), list(range(150)) + [3]]
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "temperature": 0}
    with serving(model) as (http, _):
        for written in 1, 0:  # the second time, caches hold the prompts
            response = http.post("/v1/completions", json=body | {"max_tokens": written}).json()
            assert response["usage"]["completion_tokens"] == 3 * written
            for ids, choice in zip(prompts, response["choices"], strict=True):
                listed, expected = choice["logprobs"]["token_logprobs"], scores_of(model, ids)
                expected = pytest.approx(expected, abs=0.02) if family == "gpt2" else expected
                assert listed[: len(ids)] == expected and len(listed) == len(ids) + written


def test_echo_lists_an_end_token_and_gives_offsets_in_the_text(http):
    body = {"prompt": "aé b", "echo": True, "logprobs": 2, "logit_bias": {"258": 100}}
    [choice] = http.post("/v1/completions", json=body).json()["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("aé b", [0, 1, 1, 2, 3, 4])
    assert choice["logprobs"]["top_logprobs"][0] is None
    *lines, _ = http.post("/v1/completions", json=body | {"stream": True}).text.split("\n\n")[:-1]
    chunks = [json.loads(line[6:])["choices"][0]["logprobs"] for line in lines]
    streamed = [each for chunk in filter(None, chunks) for each in chunk["token_logprobs"]]
    assert streamed == choice["logprobs"]["token_logprobs"]


def test_a_prompt_that_is_read_again_is_scored_once(model):
    class Scores(Listener):
        def on_prompt_logits(self, job, tokens, logits):
            seen.extend(zip(tokens, logits.tolist(), strict=True))

    seen, decoding = [], planned(model, PLAIN).job.decoding
    job = Job([10, 11, 12, 13, 14], decoding, 0, Scores(), str)
    for start, end in (0, 2), (0, 1), (1, 5):
        job.score(start, torch.arange(start, end))
    assert seen == [(11, 0), (12, 1), (13, 2), (14, 3)]


@pytest.mark.slow(20)
def test_lm_eval_gets_the_scores_of_the_python_path(model, http):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    pairs = [(f"Question {i}:", " yes" * (1 + i % 3)) for i in range(20)]
    requests = [Instance("loglikelihood", {}, pair, i) for i, pair in enumerate(pairs)]
    remote = LocalCompletionsAPI(f"{http.base_url}/v1/completions", model="tiny", batch_size=32)
    local = HFLM(model, tokenizer=byte_tokenizer())
    for ours, theirs in zip(*(lm.loglikelihood(requests) for lm in (remote, local)), strict=True):
        assert ours == (pytest.approx(theirs[0], rel=1e-6), theirs[1])


def test_tokens_in_both_spellings(http):
    def post(path="/tokenize", **fields):
        return http.post(path, json=fields).json()

    ids = byte_tokenizer().encode("é</s>")
    assert post(content="é</s>")["tokens"] == post(prompt="é</s>")["tokens"] == ids
    assert post(content="</s>", parse_special=False)["count"] == 4
    assert [t["piece"] for t in post(content="aé", with_pieces=True)["tokens"]] == [
        "a",
        [195],
        [169],
    ]
    assert post("/detokenize", tokens=ids) == {"content": "é</s>", "prompt": "é</s>"}
    usage = post("/v1/chat/completions", messages=HI, max_tokens=1)["usage"]
    assert post(messages=HI)["count"] == usage["prompt_tokens"]
    too_long = [{"role": "user", "content": "a" * 20_000}]
    assert post("/v1/messages/count_tokens", messages=too_long)["input_tokens"] > 20_000
    assert "error" in post() and "error" in post("/detokenize", tokens=[-1])


def encoded(image, format="PNG"):
    image.save(file := io.BytesIO(), format)
    return base64.b64encode(file.getvalue()).decode()


def asking_about(*urls):
    """The same question for each API."""

    def question(text_type, image):
        content = [{"type": text_type, "text": "Look:"}, *map(image, urls)]
        return [{"role": "user", "content": content}]

    def source(url):
        data = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        return data if url.startswith("data:") else {"type": "url", "url": url}

    chat = question("text", lambda url: {"type": "image_url", "image_url": {"url": url}})
    items = question("input_text", lambda url: {"type": "input_image", "image_url": url})
    blocks = question("text", lambda url: {"type": "image", "source": source(url)})
    return {
        "/v1/chat/completions": {"messages": chat},
        "/v1/responses": {"input": items},
        "/v1/messages": {"messages": blocks},
    }


@pytest.fixture(scope="module")
def seeing():
    model, processor = vision_model("qwen3_vl")
    with serving(model, tokenizer=processor) as (http, _):
        yield http, model, processor


def test_each_api_shows_the_model_its_image(seeing, monkeypatch):
    http, model, processor = seeing
    seen, real = [], Job.choose
    monkeypatch.setattr(Job, "choose", lambda job, logits: seen.append(logits) or real(job, logits))
    for seed in 0, 1:
        question = [{"role": "user", "content": parts("Look:", picture(seed))}]
        generate_many(model, processor, [question], max_new_tokens=1, progress=False)
        for path, body in asking_about(f"data:image/png;base64,{encoded(picture(seed))}").items():
            assert http.post(path, json=body | {"max_tokens": 1}).status_code == 200
        assert all(torch.equal(logits, seen[-4]) for logits in seen[-3:])
    assert not torch.equal(seen[0], seen[4])


def test_an_image_in_a_tools_result_follows_the_results():
    image = {"type": "image_url", "image_url": f"data:image/png;base64,{encoded(picture(0))}"}
    results = [{"role": "tool", "content": each} for each in ([image], "Done")]
    messages = conversation.messages_of(chat(messages=results))
    assert [each["role"] for each in messages] == ["tool", "tool", "user"]
    assert messages[2]["content"][0]["image"].tobytes() == picture(0).tobytes()


def test_no_address_is_fetched_and_no_file_is_opened(seeing, http, tmp_path, monkeypatch):
    def refusals(http, *urls):
        responses = [
            http.post(path, json=body | {"max_tokens": 1})
            for path, body in asking_about(*urls).items()
        ]
        assert [each.status_code for each in responses] == [400] * 3
        return [each.json()["error"]["message"] for each in responses]

    picture(0).save(file := tmp_path / "a.png")
    good, tiff = (f"data:image/png;base64,{encoded(picture(0), each)}" for each in ("PNG", "TIFF"))
    monkeypatch.setattr(conversation, "MOST_PIXELS", 48 * 32)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for urls, words in [
            *(([url], "fetches no address") for url in (address, str(file), file.as_uri())),
            *(([url], "takes PNG") for url in (tiff, good[:90], f"data:;base64,{file}")),
            ([good] * 2, "pixels together"),
            ([good] * 33, "32 images"),
        ]:
            assert all(words in message for message in refusals(seeing[0], *urls))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert all("takes no images" in message for message in refusals(http, good))
