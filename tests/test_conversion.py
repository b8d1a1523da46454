"""Calibration text, quality="best", formats by layer, and budgets."""

import json

import pytest
import torch
import transformers
from test_families import Trio
from tiny import float_model, last_call_was_fused, low_bit_model, mean_kl, random_ids
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import lowbit_llm
from lowbit_llm import AutoModelForCausalLM, explain
from lowbit_llm.quantize import conversion, one_pass
from lowbit_llm.quantize.divergence import SAMPLE_TEXT
from lowbit_llm.quantize.texts import read_texts, to_windows

PROSE = "Rivers carry sand to the sea, 河流把泥沙带进大海。\n" * 40
CHAT = [
    {"role": "user", "content": "Why is the sea salty?"},
    {"role": "assistant", "content": PROSE[:90]},
]


def formats_of(model):
    return {weight.name.removeprefix("model."): weight.format for weight in explain(model).weights}


@pytest.fixture
def folder(tmp_path, tokenizer):
    float_model().save_pretrained(tmp_path / "float")
    tokenizer.save_pretrained(tmp_path / "float")
    return tmp_path / "float"


@pytest.mark.slow(30)
def test_best_loses_less_on_unseen_text_in_few_more_bytes_and_is_saved(folder, tmp_path):
    original = float_model()
    default = AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True)
    state = torch.get_rng_state()
    best = AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True, quality="best")
    assert torch.equal(state, torch.get_rng_state())
    ids = original.generate(random_ids(4, 3), do_sample=True, max_new_tokens=100, eos_token_id=None)
    expected = original(ids).logits
    assert mean_kl(expected, best(ids).logits) < 0.8 * mean_kl(expected, default(ids).logits)
    assert explain(best).nbytes <= 1.025 * explain(default).nbytes and all(
        last_call_was_fused(best)
    )

    best.save_low_bit(tmp_path / "best")
    loaded = AutoModelForCausalLM.load_low_bit(tmp_path / "best")
    assert torch.equal(loaded(ids).logits, best(ids).logits)
    settings = loaded.config.quantization_config
    assert (settings.quality, settings.calibration["tokens"]) == ("best", 16384)
    with pytest.raises(ValueError, match="converted with memory_budget=None"):
        AutoModelForCausalLM.load_low_bit(tmp_path / "best", memory_budget="1 GB")


def test_the_users_text_is_used_and_only_its_digest_is_saved(folder, tmp_path, tokenizer):
    (tmp_path / "text.txt").write_text(PROSE, "utf-8")
    model = AutoModelForCausalLM.from_pretrained(
        folder, load_in_4bit=True, calibration=tmp_path / "text.txt"
    )
    twin = low_bit_model(options={"calibration": [PROSE]})
    ids = random_ids(1, 9)
    assert torch.equal(model(ids).logits, twin(ids).logits)
    assert not torch.equal(model(ids).logits, low_bit_model()(ids).logits)
    model.save_low_bit(tmp_path / "saved")
    saved = (tmp_path / "saved/config.json").read_text()
    assert '"text": "given"' in saved and "Rivers" not in saved and "text.txt" not in saved


def test_formats_by_name():
    patterns = {"mlp": "int3", "layers.1.*.up_proj": "sym_int8", "v_proj": "int4", "k_proj": "nf4"}
    trio = Trio("llama", options={"layer_formats": patterns})
    formats = formats_of(trio.ours)
    assert [formats[f"layers.{i}.mlp.up_proj"] for i in (0, 1)] == ["int3", "sym_int8"]
    assert [formats[f"layers.0.self_attn.{x}_proj"] for x in "qkv"] == ["int4", "nf4", "int4"]
    trio.check(random_ids(1, 30), [30])


def test_a_budget_is_filled_and_bits_go_where_they_matter(tokenizer):
    sizes = []
    for budget in ("0.26 MB", 300_000, "1GiB"):
        model = float_model(hidden_size=128, intermediate_size=256)
        model.model.layers[0].mlp.down_proj.weight.data *= 1e-3
        lowbit_llm.optimize_model(
            model, tokenizer=tokenizer, memory_budget=budget, layer_formats={"1.mlp.up": "int4"}
        )
        sizes.append(explain(model).nbytes)
        formats = formats_of(model)
        assert formats["layers.1.mlp.up_proj"] == "int4"
        assert formats["layers.0.mlp.gate_proj"] == ("int6" if budget == "1GiB" else "int2")
    assert 252_000 < sizes[0] <= 260_000 and 292_000 < sizes[1] <= 300_000


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_budget_reports_the_kl_that_results(family, tokenizer, tmp_path):
    original = float_model(family).bfloat16()
    original.save_pretrained(tmp_path / "float"), tokenizer.save_pretrained(tmp_path / "float")
    budget = sum(each.numel() for each in original.parameters()) // 2
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "float", load_in_4bit=True, memory_budget=budget, optimize_model=False
    )
    window = original.config.max_position_embeddings - 2
    ids = tokenizer(SAMPLE_TEXT.read_text("utf-8"), return_tensors="pt").input_ids[:, :512]
    original = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "float", dtype="float32"
    )
    with torch.no_grad():
        expected = mean_kl(original(ids[:, :window]).logits, model(ids[:, :window]).logits)
    model.save_low_bit(tmp_path / "saved")
    report = explain(AutoModelForCausalLM.load_low_bit(tmp_path / "saved"))
    assert report.kl == pytest.approx(float(expected), rel=0.02) and "KL from" in repr(report)


def test_running_a_layer_again_to_save_memory_changes_no_weight(monkeypatch, tokenizer):
    monkeypatch.setitem(conversion._TOKENS, "best", 1024)
    monkeypatch.setattr(conversion, "_BATCH_TOKENS", 512)
    options, calls = {"calibration": [PROSE * 2], "quality": "best", "tokenizer": tokenizer}, []
    honest = LlamaDecoderLayer.forward
    monkeypatch.setattr(
        LlamaDecoderLayer, "forward", lambda *a, **k: calls.append(1) or honest(*a, **k)
    )
    kept, usual = lowbit_llm.optimize_model(float_model(), **options), len(calls)
    monkeypatch.setattr(one_pass, "_MOST_KEPT_BYTES", 0)
    again = lowbit_llm.optimize_model(float_model(), **options)
    assert len(calls) > 2 * usual
    assert all(map(torch.equal, kept.parameters(), again.parameters()))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"memory_budget": "10 KB"}, "too small: in 2 bits this model needs 0.2 MB"),
        ({"memory_budget": "plenty"}, 'such as "5 GB"'),
        ({"memory_budget": -1}, 'such as "5 GB"'),
        ({"quality": "good"}, '"default" or "best"'),
        ({"quality": "best", "load_in_low_bit": "nf4"}, "need int2, int3, int4, int5 or int6"),
        ({"calibration": [PROSE], "load_in_low_bit": "nf4"}, "calibration needs int2"),
        ({"calibration": ["Too short."]}, "ends after 10 tokens, at Text 1"),
        ({"layer_formats": {"mlq": "int3"}}, "'mlq', which matches no weight"),
        ({"layer_formats": {"mlp": "int1"}}, "Unknown low-bit format 'int1'"),
        ({"quality": "best", "load_in_4bit": False}, "quality applies to low-bit loads"),
    ],
)
def test_bad_options(folder, options, message):
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(folder, **{"load_in_4bit": True} | options)


def test_files_as_people_save_them(tmp_path):
    lines = [
        json.dumps(entry, ensure_ascii=False)
        for entry in ({"messages": CHAT}, CHAT, {"text": "a\u2028b"}, "c")
    ]
    (tmp_path / "a.JSONL").write_bytes(("\ufeff" + "\r\n\r\n".join(lines) + " \r\n").encode())
    assert list(read_texts(tmp_path / "a.JSONL").values()) == [CHAT, CHAT, "a\u2028b", "c"]
    (tmp_path / "b.txt").write_bytes(("\ufeff" + PROSE.replace("\n", "\r\n")).encode())
    assert list(read_texts(str(tmp_path / "b.txt")).values()) == [PROSE.strip()]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.txt", b" \n", "a.txt is empty"),
        ("a.txt", b"fine\ncaf\xe9", "line 2, is not UTF-8"),
        ("a.txt", "wide".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", b'"fine"\n\n{"text": "cut', "line 3, is not JSON"),
        ("a.jsonl", b"[" * 100_000, "line 1, is not JSON"),
        ("a.jsonl", b'"fine"\n{"prompt": "x"}', "line 2 is not a string"),
        (
            "a.jsonl",
            b'[{"role": "user", "content": "x"}, {"content": "y"}]',
            'line 1: message 2 has no "role"',
        ),
        ("a.jsonl", b'"\\ud83d"', "line 1 holds half"),
    ],
)
def test_broken_files_name_their_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_texts(tmp_path / name)


def test_chats_go_through_the_template(tokenizer):
    windows = to_windows(read_texts([CHAT, CHAT]), tokenizer, 100, 250)
    assert list(map(len, windows)) == [100, 100, 50]
    assert tokenizer.decode(windows[0]).startswith("<s>u:Why is the sea salty?</s><s>a:Rivers")
