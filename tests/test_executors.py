"""Whole models on a stand-in device, alone and together with the CPU."""

import pytest
import stand_in
import torch
from mtp_checkpoints import save_checkpoint
from test_assistant import float_assistant, target
from tiny import (
    last_call_was_fused,
    logits_in_chunks,
    low_bit_model,
    mean_kl,
    random_ids,
    relative_error,
)
from tiny_families import KINDS

import lowbit_llm
from lowbit_llm.devices import probe
from lowbit_llm.devices.backend import ThroughCpu
from lowbit_llm.devices.torch_ops import TorchOps
from lowbit_llm.generation.draft_length import Acceptance
from lowbit_llm.generation.sampling import NaNLogitsError, choose
from lowbit_llm.generation.stream import Stream
from lowbit_llm.loading.placement import place
from lowbit_llm.quantize.request import Placement

IDS = random_ids(1, 70)
SCORED = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}


@pytest.fixture
def device(monkeypatch):
    """Packed weights compute as on the CPU, so that only the executor can cause a difference."""
    monkeypatch.setattr(TorchOps, "linear", ThroughCpu.linear)
    monkeypatch.setattr(TorchOps, "rows", ThroughCpu.rows)
    monkeypatch.setattr(probe, "_probe", lambda *_: None)
    yield stand_in.device()
    probe._find.cache_clear()


def split(model, device, *there):
    layers = [f"model.layers.{index}" for index in range(len(model.model.layers))]
    others = [f"model.{name}" for name, _ in model.model.named_children() if name != "layers"]
    device_map = dict.fromkeys([*others, *layers, "lm_head"], "cpu") | dict.fromkeys(there, device)
    place(model, Placement(device_map=device_map))
    return model


def generated(model, ids, **options):
    output = model.generate(ids, max_new_tokens=3, **SCORED, **options)
    return torch.stack(output.logits).cpu()


@pytest.mark.parametrize("family", [*KINDS, "gpt_oss"])
def test_the_twins_give_the_cpus_logits(device, family, monkeypatch):
    monkeypatch.setattr("lowbit_llm.state.layout.CPU", None)  # only the CPU would pack int8 pages
    model = low_bit_model(family, options={"kv_cache": "int8"} if family == "gemma2" else None)
    sizes = {"gemma2": [62, 5], "glm_moe_dsa": [62, 5], "qwen4_moe_text": [26, 5]}.get(
        family, [3, 2]
    )
    ids = IDS[:, : sum(sizes)]
    expected = logits_in_chunks(model, ids, sizes)
    actual = logits_in_chunks(model.to(device), ids.to(device), sizes)
    assert actual.device == device and all(last_call_was_fused(model))
    errors = (actual.cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < 0.02 and errors[0, -1] < 0.05
    assert f"fused, in torch on {device}" in repr(lowbit_llm.explain(model))
    assert torch.equal(logits_in_chunks(model.cpu(), ids, sizes), expected)


def test_generate_with_padding_on_the_device(device):
    model, ids = low_bit_model("qwen3_5_text"), random_ids(2, 5)
    mask = torch.tensor([[1] * 5, [0, 0, 1, 1, 1]])
    expected = generated(model, ids, attention_mask=mask)
    actual = generated(model.to(device), ids.to(device), attention_mask=mask.to(device))
    assert relative_error(actual, expected) < 0.02


@pytest.mark.parametrize("there", [["model.layers.0"], ["model.layers.2", "lm_head", "model.norm"]])
def test_a_model_on_two_devices_stays_fused(device, there):
    kinds = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    model = low_bit_model("qwen3_5_text", num_hidden_layers=3, **kinds)
    expected, whole = generated(model, IDS[:, :5]), model(IDS[:, :5]).logits
    split(model, device, *there)
    assert relative_error(generated(model, IDS[:, :5]), expected) < 0.02
    assert relative_error(model(IDS[:, :5]).logits.cpu(), whole) < 0.02
    layers = lowbit_llm.explain(model).layers
    assert all(layer.fused for layer in layers) and all(last_call_was_fused(model))
    assert [layer.name for layer in layers if layer.runs_on] == there[:1]


def test_torchs_own_multiplies_decode_no_whole_table(monkeypatch):
    model = low_bit_model(num_hidden_layers=1, hidden_size=64, intermediate_size=64)
    expected = generated(model, IDS[:, :2])[0]
    model.to(stand_in.device())
    monkeypatch.setattr(lowbit_llm.formats.reference, "decode", None)
    logits = model.generate(IDS[:, :2], max_new_tokens=1, **SCORED).logits[0]
    assert relative_error(logits.cpu(), expected) < 0.05


@pytest.mark.parametrize("there", [["model.layers.0"], [""]])
def test_a_chat_is_saved_and_goes_on_from_its_cache(device, tokenizer, tmp_path, there):
    kinds = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    model = low_bit_model("qwen3_5_text", num_hidden_layers=3, **kinds)
    split(model, device, *there) if there[0] else model.to(device)
    chat = lowbit_llm.Chat(model, tokenizer, max_new_tokens=2, do_sample=False)
    chat.send("a")
    chat.save(tmp_path / "chat")
    loaded = lowbit_llm.Chat.load(tmp_path / "chat", model, tokenizer)
    ours, theirs = (each._cache.state for each in (chat, loaded))
    assert theirs.length == ours.length > 0
    for places in ours.layout.recurrent.values():
        assert all(theirs.read_recurrent(each).equal(ours.read_recurrent(each)) for each in places)
    assert theirs.pools[0].read(0, ours.length, 1).equal(ours.pools[0].read(0, ours.length, 1))
    assert loaded.send("b") == chat.send("b")


def test_many_replies_at_once_with_drafts(device, tokenizer, cheap_drafts):
    model, prompts = low_bit_model("lfm2"), ["abababab", "c"]
    options = {"max_new_tokens": 3, "do_sample": False, "lookahead": 2, "repetition_penalty": 0.01}
    expected = lowbit_llm.generate_many(model, tokenizer, prompts, **options)
    actual = lowbit_llm.generate_many(model.to(device), tokenizer, prompts, **options)
    assert [each.token_ids for each in actual] == [each.token_ids for each in expected]
    assert sum(each.speculation.drafted for each in actual) > 0


def test_a_watched_layer_runs_its_own_forward_on_the_same_cache(device):
    model = low_bit_model("qwen3_5_text", layer_types=["full_attention", "linear_attention"])
    seen = []  # what attention has given, before later multiplies amplify its rounding
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, rows: seen.append(rows[0].cpu()))
    expected = logits_in_chunks(model, IDS[:, :4], [3, 1])
    actual = logits_in_chunks(model.to(device), IDS[:, :4].to(device), [3, 1])
    assert last_call_was_fused(model) == [False, True]
    assert relative_error(seen[2], seen[0]) < 0.005 and relative_error(seen[3], seen[1]) < 0.005
    assert mean_kl(expected, actual.cpu()) < 2e-3


def test_a_cache_from_another_device_is_refused(device):
    model = low_bit_model()
    cache = model(IDS[:, :2], use_cache=True).past_key_values
    with pytest.raises(ValueError, match="other layers than the model needs"):
        model.to(device)(IDS[:, 2:3].to(device), past_key_values=cache)


def test_sampling_on_the_device_by_the_cpus_generator(device):
    probabilities = torch.tensor([0, 0.1, 0, 0.6, 0.3, 0])
    scores = probabilities.log().expand(4000, -1).to(device)
    first, again = (choose(scores, True, torch.Generator().manual_seed(1)) for _ in range(2))
    shares = first.bincount(minlength=6) / 4000
    assert torch.equal(first, again) and torch.equal(shares == 0, probabilities == 0)
    assert (shares - probabilities).abs().max() < 0.03
    for do_sample in (False, True):
        with pytest.raises(NaNLogitsError):
            choose(scores[:1] * torch.nan, do_sample, None)


@pytest.mark.filterwarnings("error:The assistant runs its own forward")
@pytest.mark.parametrize("drafter", ["mtp", "assistant"])
def test_a_drafter_follows_the_model(device, tmp_path, cheap_drafts, monkeypatch, drafter):
    if drafter == "mtp":
        save_checkpoint("qwen3_5_text", tmp_path)
        model = lowbit_llm.AutoModelForCausalLM.from_pretrained(
            tmp_path, load_in_low_bit="sym_int8"
        )
        options = {"use_mtp": True}
    else:
        model, options = target("gemma4"), {"assistant_model": float_assistant("gemma4")}
    drafts, decode_piece = [], Stream.decode_piece
    monkeypatch.setattr(Acceptance, "best_length", lambda self, evidence, price, most: most)
    monkeypatch.setattr(Stream, "decode_piece", lambda s, d: drafts.append(d) or decode_piece(s, d))
    for where in ("cpu", device):
        model.to(where).generate(IDS[:, :2], max_new_tokens=3, do_sample=False, **options)
    assert drafts[0] and drafts[: len(drafts) // 2] == drafts[len(drafts) // 2 :]
