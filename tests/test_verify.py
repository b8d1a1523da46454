"""verify passes healthy models, and names the place of planted faults."""

import json
import weakref

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from tiny import (
    SMOL,
    float_model,
    low_bit_model,
    mean_kl,
    plant_in_ops,
    with_other_pairs,
    with_window_changed,
)
from tiny_families import KINDS

import lowbit_llm
from lowbit_llm import cli, verify
from lowbit_llm.generation.rope import RotarySource
from lowbit_llm.kernels.pages import Pages
from lowbit_llm.ops.definitions import Attend, WriteKV


def failures(model, **options):
    verdict = verify(model, **{"long_tokens": 256} | options)
    failed = {check.name: check for check in verdict.checks if not check.passed}
    assert verdict.passed == (not failed) and ("FAIL" in repr(verdict)) == bool(failed)
    return failed


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.slow(5)
def test_healthy_models_pass_at_every_seed(family, pytestconfig):
    for seed in range(2 if pytestconfig.getoption("--brief") else 20):
        options = {"kv_cache": "int8"} if seed % 2 else {}
        assert not failures(low_bit_model(family, seed, options), long_tokens=128), seed


@pytest.mark.parametrize(
    "family, fields",
    [
        ("apertus", {}),
        ("gpt2", {"num_key_value_heads": ..., "head_dim": ...}),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "head_dim": ...}),
        (
            "llama",
            {
                "max_position_embeddings": 200,
                "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0},
            },
        ),
    ],
)
def test_other_models_pass(family, fields):
    assert not failures(low_bit_model(family, **fields))


def test_a_shifted_mask(monkeypatch):
    plant_in_ops(monkeypatch, Attend, lambda op: with_window_changed(op, -op.attention.cache_layer))
    failed = failures(low_bit_model("mistral"))
    first = failed["optimize_model on, cache off"]
    assert first.layer == "model.layers.1" and 23 <= first.position < 30
    assert "optimize_model off, cache off" not in failed


def test_a_wrong_rotary_layout(monkeypatch):
    plant_in_ops(monkeypatch, WriteKV, with_other_pairs)
    model = low_bit_model()
    first = failures(model)["optimize_model on, cache on"]
    assert (first.layer, first.position) == ("model.layers.0", 1)


def test_a_rope_table_that_goes_stale(monkeypatch):
    model = low_bit_model()
    rotary = model.model.rotary_emb
    rotary.forward = lambda like, position_ids: type(rotary).forward(
        rotary, like, position_ids.clamp(max=1100)
    )
    failed = failures(model, long_tokens=1280)
    assert list(failed) == ["chunked prefill"]
    assert (
        failed["chunked prefill"].layer == "model.layers.0"
        and 1100 < failed["chunked prefill"].position < 1105
    )


def test_a_stale_table_that_only_generate_uses(monkeypatch):
    honest = RotarySource._tables
    monkeypatch.setattr(
        RotarySource,
        "_tables",
        lambda self, runs: honest(
            self, [range(min(p, 230), min(p, 230) + 1) for r in runs for p in r]
        ),
    )
    first = failures(low_bit_model())["long generation"]
    assert (first.layer, first.position) == ("the cache of model.layers.0", 231)


def test_a_corrupt_weight_block():
    model = low_bit_model()
    model.model.layers[1].mlp.up_proj.parsed().panels[2, 600:640] = 0
    first = failures(model)["weights"]
    assert first.layer == "model.layers.1.mlp.up_proj" and "rows 32 to 47" in first.detail


def test_a_dropped_cache_token(monkeypatch):
    honest = Pages.reserve

    def dropping(self, past, tokens, window):
        if past == 43 and self.shape.layers == 2:
            for field in self.shape.fields(self.pages[0]):
                field[1, :, 30] = 0
        return honest(self, past, tokens, window)

    monkeypatch.setattr(Pages, "reserve", dropping)
    failed = failures(low_bit_model())
    first = failed["optimize_model on, cache on"]
    assert first.layer == "model.layers.1" and 43 <= first.position < 60
    assert "optimize_model on, cache off" not in failed


@pytest.mark.slow(10)
def test_the_command_measures_writes_and_fails(tmp_path, tokenizer, capsys, monkeypatch):
    original = float_model()
    original.save_pretrained(tmp_path / "<float>")
    tokenizer.save_pretrained(tmp_path / "<float>")
    (tmp_path / "text").write_text("Some text of the user's own. " * 30)
    command = ["verify", tmp_path / "<float>", "--long-tokens", 128, "--text", tmp_path / "text"]
    outputs = [
        item for kind in ("json", "html", "logits") for item in (f"--{kind}", tmp_path / kind)
    ]
    assert cli.main(list(map(str, [*command, *outputs, "--formats", "int3", "sym_int8"]))) == 0
    assert "Is the implementation right? Yes" in capsys.readouterr().out

    record, logits = json.loads((tmp_path / "json").read_text()), load_file(tmp_path / "logits")
    own, int3, int8 = record["costs"]
    assert record["passed"] and record["tokens"] == len(logits["token_ids"]) == 869
    assert (
        int8["kl"]["value"] < own["kl"]["value"] < int3["kl"]["value"] < int3["kl_99th_percentile"]
    )
    assert (
        int3["nbytes"] < own["nbytes"] < int8["nbytes"]
        and 0 < own["kl"]["error"] < own["kl"]["value"]
    )
    assert own["kl"]["value"] == pytest.approx(
        mean_kl(logits["original"], logits["model"]), rel=1e-3
    )
    torch.testing.assert_close(
        logits["original"][:512], original(logits["token_ids"][None, :512]).logits[0]
    )
    page = (tmp_path / "html").read_text()
    assert "data:image/png" in page and "&lt;float&gt;" in page

    model = low_bit_model()
    model.lm_head.parsed().panels[0, 99] += 1
    model.save_low_bit(tmp_path / "damaged")
    assert cli.main(["verify", str(tmp_path / "damaged"), "--long-tokens", "128"]) == 3
    assert "lm_head: a block in rows 0 to 15" in capsys.readouterr().out


def test_a_long_text_costs_no_more_logits_at_once(tmp_path, tokenizer, monkeypatch):
    float_model(max_position_embeddings=64).save_pretrained(tmp_path)
    load = lowbit_llm.AutoModelForCausalLM.from_pretrained
    model = load(tmp_path, load_in_low_bit="nf4", tokenizer=tokenizer)
    honest, alive, counts = F.cross_entropy, weakref.WeakValueDictionary(), []

    def counting(logits, *args, **kwargs):
        alive[id(logits._base)] = logits._base
        counts.append(len(alive))
        return honest(logits, *args, **kwargs)

    monkeypatch.setattr(F, "cross_entropy", counting)
    options = {"tokens": 10 * 64, "long_tokens": 0}
    streamed = verify(model, **options)
    assert len(counts) == 20 and max(counts) < 8
    kept = verify(model, logits_file=tmp_path / "logits", **options)
    assert streamed.costs[0].kl == kept.costs[0].kl
    assert streamed.original_perplexity == kept.original_perplexity


def test_a_long_prompt_gets_logits_only_for_its_reply():
    model, lengths = low_bit_model(), []
    model.register_forward_hook(lambda _, __, output: lengths.append(output.logits.shape[1]))
    assert not failures(model, long_tokens=200) and max(lengths) == 96


def test_a_saved_model_needs_its_original_for_costs(tmp_path):
    low_bit_model().save_low_bit(tmp_path)
    model = lowbit_llm.AutoModelForCausalLM.load_low_bit(tmp_path)
    with pytest.raises(ValueError, match="needs the float model"):
        verify(model, formats=["nf4"])
    with pytest.raises(ValueError, match="is quantized"):
        verify(model, original=tmp_path, long_tokens=0)


@pytest.mark.slow(40)
def test_the_default_format_on_a_real_model(smol, pytestconfig):
    tokens, long_tokens = (512, 256) if pytestconfig.getoption("--brief") else (2048, 512)
    verdict = verify(smol, original=SMOL, tokens=tokens, long_tokens=long_tokens)
    assert verdict.passed, verdict
    assert verdict.costs[0].kl.value < 0.08
