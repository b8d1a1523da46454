"""ChatGLM checkpoints in their original layouts, against what their own code gave."""

import ast
import base64
import inspect
import json
import runpy
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file
from tiny import QUESTIONS, converse, last_call_was_fused, mean_kl, random_ids

import lowbit_llm
from lowbit_llm import AutoModel, AutoTokenizer
from lowbit_llm.batching.job import Listener
from lowbit_llm.batching.scheduler import Scheduler
from lowbit_llm.chat.history import to_messages
from lowbit_llm.chatglm.dialects import ChatGLM3Dialect
from lowbit_llm.serve.planner import Planner
from lowbit_llm.serve.protocol import ChatRequest, parse

GREEDY = {"do_sample": False, "max_new_tokens": 8}
IDS = random_ids(1, 40) + 300


@pytest.fixture(scope="module")
def write_tiny(shared_data):
    return runpy.run_path(str(shared_data / "chatglm/make_tiny.py"))["write"]


@pytest.fixture(scope="module")
def folders(write_tiny, tmp_path_factory):
    """With code that must never run."""
    made = {generation: tmp_path_factory.mktemp("model") for generation in (2, 3)}
    for generation, folder in made.items():
        write_tiny(folder, generation)
        for kind in ("configuration", "modeling", "tokenization"):
            (folder / f"{kind}_chatglm.py").write_text("raise SystemExit('the folder ran')")
    return made


@pytest.fixture(scope="module", params=[2, 3])
def recorded(request, folders, shared_data):
    folder = folders[request.param]
    expected = json.loads((shared_data / f"chatglm/expected_v{request.param}.json").read_bytes())
    model = AutoModel.from_pretrained(folder, dtype=torch.float32, trust_remote_code=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    return model, tokenizer, expected


@pytest.fixture(scope="module")
def chatglm2(folders):
    model = AutoModel.from_pretrained(folders[2], load_in_4bit=True, trust_remote_code=True)
    return model, AutoTokenizer.from_pretrained(folders[2])


@pytest.fixture(scope="module")
def chatglm3(folders):
    return AutoModel.from_pretrained(folders[3])


def rewritten(source, target, edit_tensors=None, **config_fields):
    """A copy of a checkpoint in one safetensors file."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("pytorch_model*"))
    tensors = {}
    for shard in source.glob("*.bin"):
        tensors |= torch.load(shard, weights_only=True)
    if edit_tensors:
        edit_tensors(tensors)
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | config_fields
    (target / "config.json").write_text(json.dumps(config))
    return target


def test_token_ids(recorded):
    _, tokenizer, expected = recorded
    for case in expected["encode"]:
        assert tokenizer.encode(case["text"]) == case["ids"]
        assert tokenizer.decode(case["ids"][2:]) == case["text"]


def test_prompt(recorded):
    model, tokenizer, expected = recorded
    query, history = expected["prompt"]["query"], expected["prompt"]["history"]
    if expected["generation"] == 2:
        inputs = model.build_inputs(tokenizer, query, history)
    else:
        inputs = tokenizer.build_chat_input(query, history)
    assert inputs["input_ids"].tolist() == [expected["prompt"]["ids"]]
    assert inputs["position_ids"].tolist() == [list(range(inputs["input_ids"].shape[1]))]


@torch.no_grad()
def test_logits(recorded):
    model, _, expected = recorded
    cases = expected["logits"]["top5"]
    positions = torch.tensor([case["position"] for case in cases])
    top = model(
        torch.arange(3000)[None] * 7919 % 60000 + 300, logits_to_keep=positions
    ).logits.topk(5)
    assert top.indices[0].tolist() == [case["ids"] for case in cases]
    values = torch.tensor([case["values"] for case in cases])
    torch.testing.assert_close(top.values[0], values, atol=1e-3, rtol=0)


@pytest.mark.parametrize("with_cache", [False, True])
def test_greedy_turns(recorded, with_cache):
    model, tokenizer, expected = recorded
    # The original ChatGLM3 drops its eighth token, so seven give its text.
    options = GREEDY | {"max_new_tokens": 8 if expected["generation"] == 2 else 7}
    history, cache = [], None
    for turn in expected["stream_chat"]["turns"]:
        arguments = {"history": history, "past_key_values": cache, "return_past_key_values": True}
        steps = list(model.stream_chat(tokenizer, turn["query"], **arguments, **options))
        assert [step[0] for step in steps] == turn["yields"]
        assert model.chat(tokenizer, turn["query"], history, **options) == steps[-1][:2]
        history, cache = steps[-1][1], steps[-1][2] if with_cache else None
        assert json.loads(json.dumps(history)) == turn["history"]


def test_a_length_stop_keeps_its_last_token(recorded):
    model, tokenizer, expected = recorded
    first = expected["stream_chat"]["turns"][0]
    yields = [step[0] for step in model.stream_chat(tokenizer, first["query"], **GREEDY)]
    assert len(yields) == 8 and yields[:7] == first["yields"][:7]


def test_signatures_and_untouched_arguments(recorded):
    model, tokenizer, expected = recorded
    names = list(inspect.signature(model.stream_chat).parameters)
    assert names[:4] == [
        "tokenizer",
        "query",
        "history",
        "past_key_values" if expected["generation"] == 2 else "role",
    ]
    history, processors = [], transformers.LogitsProcessorList()
    banned = model.chat(
        tokenizer, "你好", history, logits_processor=processors, suppress_tokens=[9], **GREEDY
    )
    assert banned == model.chat(tokenizer, "你好", **GREEDY)
    assert history == [] and processors == []


def test_left_padding(recorded):
    batch = recorded[1](["你好", "世界第一高峰？"], padding=True)
    assert batch["input_ids"][0] == [0, 0, 64790, 64792, 36474, 54591]
    assert batch["attention_mask"][0] == [0, 0, 1, 1, 1, 1]
    assert batch["position_ids"][0] == [0, 0, 0, 1, 2, 3]


@pytest.mark.parametrize("options", [GREEDY, {"max_new_tokens": 8}], ids=["greedy", "sampled"])
def test_ten_turns_are_the_same_with_a_cache_and_without(chatglm2, options):
    cached, caches = converse(*chatglm2, QUESTIONS, True, **options)
    assert cached == converse(*chatglm2, QUESTIONS, False, **options)[0]
    assert all(cache.reused_tokens > 10 * turn for turn, cache in enumerate(caches) if turn)
    assert all(last_call_was_fused(chatglm2[0]))


def test_history_without_a_cache_is_not_lost(chatglm2):
    model, tokenizer = chatglm2
    history = [("你好", "你好👋！")]
    *_, (response, _, _) = model.stream_chat(
        tokenizer, "山", history, return_past_key_values=True, **GREEDY
    )
    assert response == model.chat(tokenizer, "山", history, **GREEDY)[0]
    assert response != model.chat(tokenizer, "山", **GREEDY)[0]


def test_stream_generate_continues_its_cache(chatglm2):
    model, tokenizer = chatglm2
    first = model.build_inputs(tokenizer, "你好")
    steps = list(model.stream_generate(**first, return_past_key_values=True, **GREEDY))
    assert torch.equal(steps[-1][0], model.generate(**first, **GREEDY)) and len(steps) == 8
    ids, cache = steps[-1]
    more = model.build_stream_inputs(tokenizer, "山", [("你好", "")])["input_ids"]
    assert more[0, :5].tolist() == [13, 13, 30995, 30951, 517]
    *_, continued = model.stream_generate(more, past_key_values=cache, **GREEDY)
    whole = model.generate(torch.cat((ids[:, :-1], more), dim=1), **GREEDY)
    assert torch.equal(continued, whole[:, ids.shape[1] - 1 :])


def test_low_bit_is_close_to_float_and_survives_a_save(folders, chatglm2, tmp_path):
    model, tokenizer = chatglm2
    original = AutoModel.from_pretrained(folders[2], dtype=torch.float32)
    plain = AutoModel.from_pretrained(folders[2], load_in_low_bit="sym_int4")
    assert mean_kl(original(IDS).logits, model(IDS).logits) < mean_kl(
        original(IDS).logits, plain(IDS).logits
    )
    assert mean_kl(lowbit_llm.dequantize(model)(IDS).logits, model(IDS).logits) < 0.005
    model.save_low_bit(tmp_path)
    loaded, loaded_tokenizer = (
        AutoModel.load_low_bit(tmp_path),
        AutoTokenizer.from_pretrained(tmp_path),
    )
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    assert loaded.chat(loaded_tokenizer, "你好", **GREEDY) == model.chat(
        tokenizer, "你好", **GREEDY
    )
    assert torch.equal(original.quantize(4, tokenizer=tokenizer)(IDS).logits, model(IDS).logits)


def test_safetensors_without_any_code(folders, chatglm2, tmp_path):
    folder = rewritten(folders[2], tmp_path / "copy")
    for file in folder.glob("*.py"):
        file.unlink()
    assert (
        transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True).encode("你好")[
            -1
        ]
        == 54591
    )
    model = lowbit_llm.AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True)
    assert torch.equal(model(IDS).logits, chatglm2[0](IDS).logits)


@pytest.mark.parametrize("generation, ratio", [(2, 16), (3, 50)])
def test_32k_variants_scale_their_angles_each_in_its_own_way(folders, tmp_path, generation, ratio):
    folder = rewritten(folders[generation], tmp_path / "long", rope_ratio=ratio)
    rotary = AutoModel.from_pretrained(folder, load_in_4bit=True).model.rotary_emb
    exponents = -torch.arange(16) / 16
    frequencies = 10000**exponents / ratio if generation == 2 else (10000 * ratio) ** exponents
    cos, _ = rotary(torch.empty(0), torch.tensor([[100]]))
    torch.testing.assert_close(cos[0, 0, :16], (100 * frequencies).cos(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_checkpoints_keep_their_values(folders, tmp_path, bits):
    values = {}

    def quantize(tensors):
        for name in [
            name for name, tensor in tensors.items() if ".layers." in name and tensor.dim() == 2
        ]:
            scale = (tensors[name].abs().amax(1) / (2 ** (bits - 1) - 1)).half()
            levels = (
                (tensors[name].float() / scale[:, None]).round().clamp(-127, 127).to(torch.int8)
            )
            values[name] = levels * scale.float()[:, None]
            tensors[name] = levels if bits == 8 else levels[:, ::2] << 4 | levels[:, 1::2] & 15
            tensors[f"{name}_scale"] = scale

    folder = rewritten(folders[2], tmp_path / "quantized", quantize, quantization_bit=bits)
    packed = AutoModel.from_pretrained(folder, load_in_low_bit="int4" if bits == 4 else "sym_int8")
    packed.save_low_bit(tmp_path / "saved")
    in_float = AutoModel.from_pretrained(folder, dtype=torch.float32)
    for model in (packed, AutoModel.load_low_bit(tmp_path / "saved"), in_float):
        layer, old = model.model.layers[1], "transformer.encoder.layers.1"
        assert torch.equal(layer.mlp.down_proj.weight, values[f"{old}.mlp.dense_4h_to_h.weight"])
        assert torch.equal(
            layer.self_attn.v_proj.weight,
            values[f"{old}.self_attention.query_key_value.weight"][-128:],
        )
    assert mean_kl(in_float(IDS).logits, packed(IDS).logits) < 0.03 and all(
        last_call_was_fused(packed)
    )


def test_glm4(folders, tmp_path):
    stops = [258, 265, 267]
    folder = rewritten(
        folders[3], tmp_path / "next", rope_ratio=500, eos_token_id=stops, pad_token_id=258
    )
    pieces = [bytes([byte]) for byte in range(256)] + [b"hi", "你".encode()[:2]]
    lines = [f"{base64.b64encode(piece).decode()} {rank}" for rank, piece in enumerate(pieces)]
    (folder / "tokenizer.model").write_text("\n".join(lines))
    auto_map = {"AutoTokenizer": ["tokenization_chatglm.ChatGLM4Tokenizer", None]}
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "ChatGLM4Tokenizer", "auto_map": auto_map})
    )
    model = AutoModel.from_pretrained(folder, load_in_4bit=True, trust_remote_code=True)
    assert model.config.rope_parameters["rope_theta"] == 5e6
    model.save_low_bit(tmp_path / "saved")
    for source in (folder, tmp_path / "saved"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=True)
        assert tokenizer.encode("hi你") == [260, 262, 256, 257, 0xA0]
        assert tokenizer.decode([256, 257, 0xA0]) == "hi你"
        *_, (_, history, cache) = model.stream_chat(
            tokenizer,
            "hi",
            return_past_key_values=True,
            suppress_tokens=list(range(128, 65024)),
            **GREEDY,
        )
        assert cache.token_ids[:6] == [260, 262, 265, 10, 256, 266]
        assert [message["role"] for message in history] == ["user", "assistant"]
    with pytest.raises(ValueError, match="whitespace characters in a row"):
        tokenizer.encode(" " * 1_100_000 + "a")
    tools = [{"role": "system", "content": "", "tools": []}]
    assert model.process_response('sum\n{"a": [1]}', tools)[0] == {
        "name": "sum",
        "parameters": {"a": [1]},
    }


@pytest.mark.parametrize(
    "output, has_tools, response",
    [
        ("\n 训练于[[训练时间]] ", False, "训练于2023年"),
        ("no newline", False, "no newline"),
        (
            "\nFirst<|assistant|>interpreter\nprint(1)",
            False,
            {"name": "interpreter", "content": "print(1)"},
        ),
        (
            "weather\n```python\ntool_call(city='北京', days=[1, 2])\n```",
            True,
            {"name": "weather", "parameters": {"city": "北京", "days": [1, 2]}},
        ),
        (
            "run\n```python\ntool_call(x=exit())\n```",
            True,
            {"name": "run", "content": "```python\ntool_call(x=exit())\n```"},
        ),
    ],
)
def test_chatglm3_tool_calls_are_parsed_and_never_run(chatglm3, output, has_tools, response):
    history = [{"role": "system", "content": "", "tools": []}] if has_tools else []
    found, updated = chatglm3.process_response(output, history)
    assert found == response and len(updated) == len(history) + 1 + output.count("<|assistant|>")


def test_a_streamed_tool_call_is_not_parsed_at_every_token(monkeypatch):
    text = "sum\n```python\ntool_call(a=[\n" + "1,\n" * 50 + "])\n```"
    parsed, honest = [], ast.parse
    monkeypatch.setattr(ast, "parse", lambda *a, **k: parsed.append(1) or honest(*a, **k))
    for end in range(len(text) + 1):
        response, _ = ChatGLM3Dialect.read_reply(text[:end], [{"role": "system", "tools": []}])
    assert response["parameters"] == {"a": [1] * 50} and len(parsed) < 5


@pytest.mark.filterwarnings("error::UserWarning")
def test_text_parts_work_and_nothing_is_dropped_in_silence(chatglm2):
    model, tokenizer = chatglm2
    said = {"role": "user", "content": [{"type": "text", "text": "山"}]}
    assert tokenizer.build_prompt("水", [said]) == tokenizer.build_prompt(
        "水", [said | {"content": "山"}]
    )
    reply = model.chat(tokenizer, "水", [said], **GREEDY)[0]
    assert (
        reply
        == model.chat(tokenizer, "水", [said | {"content": "山"}], temperature=0, max_new_tokens=8)[
            0
        ]
    )
    with pytest.warns(UserWarning, match="leaves out 'name'"):
        model.chat(tokenizer, "水", [said | {"name": "Ada"}], **GREEDY)
    with pytest.raises(ValueError, match="does not take inputs_embeds"):
        next(model.stream_generate(IDS, inputs_embeds=torch.ones(1)))


def test_the_round_template_numbers_its_rounds(chatglm2):
    tokenizer, pairs = chatglm2[1], [("a", "b"), ("c", "d")]
    messages = [*to_messages(pairs), {"role": "user", "content": "e"}]
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    assert text == "[gMASK]sop" + tokenizer.build_prompt("e", pairs)


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"position_encoding_2d": True}, "ChatGLM-6B, the first generation"),
        ({"pre_seq_len": 128}, "pre_seq_len=128"),
        ({"num_layers": 3}, "lacks transformer.encoder.layers.2"),
        ({"num_layers": 1}, "no place for transformer.encoder.layers.1"),
        ({"add_qkv_bias": False}, "no place for .*query_key_value.bias"),
        ({"multi_query_group_num": 1}, "do not fit its config.json"),
        ({"ffn_hidden_size": 512}, "mlp"),
    ],
)
def test_what_is_refused(folders, tmp_path, fields, message):
    folder = rewritten(folders[2], tmp_path / "other", **fields)
    with pytest.raises(ValueError, match=message):
        AutoModel.from_pretrained(folder, load_in_4bit=True, trust_remote_code=True)


@pytest.mark.parametrize("generation", [2, 3])
def test_the_server_chats_and_enforces_a_schema(folders, generation):
    model = AutoModel.from_pretrained(folders[generation], load_in_4bit=True)
    tokenizer = AutoTokenizer.from_pretrained(folders[generation])
    planner, scheduler = Planner(model, tokenizer, 200, {}), Scheduler(model, 2, None, 48)

    def reply(**fields):
        body = {"messages": [{"role": "user", "content": "你好"}], "temperature": 0} | fields
        [choice] = planner.plan(parse(ChatRequest, json.dumps(body).encode()), Listener())
        scheduler.submit(choice.job)
        while not choice.job.has_ended:
            scheduler.step()
        assert choice.job.error is None
        return choice.job.completion.text

    assert reply(max_tokens=8).strip() == model.chat(tokenizer, "你好", **GREEDY)[0]
    schema = {"schema": {"const": {"城市": "北京 1"}}}
    text = reply(response_format={"type": "json_schema", "json_schema": schema})
    assert json.loads(text) == {"城市": "北京 1"}
