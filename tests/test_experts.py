"""Mixtures of experts, hybrids and multimodal models."""

import json
import warnings

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny import MIXTURES, float_model, last_call_was_fused, low_bit_model, random_ids

import lowbit_llm
from lowbit_llm import AutoModelForCausalLM, explain
from lowbit_llm.formats import reference
from lowbit_llm.nn.sources import ExpertsSource
from lowbit_llm.nn.stack_view import StackView
from lowbit_llm.verify.reference import dequantized_twin, round_inputs

IDS = random_ids(2, 40)


def typical_error(actual, expected):
    """The median over positions, since a router's near tie rightly changes a few."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


def check_within_noise(model, run=lambda model: model(IDS).logits):
    """We are about as far from stock as plain torch is when it rounds activations as we do."""
    rounding, expected = dequantized_twin(model), run(lowbit_llm.dequantize(model))
    round_inputs(rounding, True)
    noise = typical_error(run(rounding), expected)
    assert noise < 0.1 and typical_error(run(model), expected) < 1.25 * noise


@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.slow(4)
def test_each_mixture_matches_stock_and_survives_a_save(tmp_path, tokenizer, family, monkeypatch):
    original = float_model(family, **MIXTURES[family])
    original.to(torch.bfloat16).save_pretrained(tmp_path / "float")
    with monkeypatch.context() as patch:
        patch.setattr(ExpertsSource, "materialize", None)  # no layer's experts are ever stacked
        model = AutoModelForCausalLM.from_pretrained(
            tmp_path / "float", load_in_4bit=True, tokenizer=tokenizer
        )
    report = explain(model)
    assert (
        sum(w.nbytes for w in report.weights if w.format.startswith("int")) > 0.95 * report.nbytes
    )
    assert all(
        p.dtype == torch.float32
        for name, p in model.named_parameters()
        if ".gate." in name or "router" in name
    )

    check_within_noise(model)
    logits, stock = model(IDS).logits, lowbit_llm.dequantize(model)
    for name, values in stock.state_dict().items():
        expected = original.state_dict()[name].float()
        assert (values - expected).norm() <= 0.1 * expected.norm(), name
    assert lowbit_llm.verify(model, long_tokens=128).passed

    model.save_low_bit(tmp_path / "packed")
    assert torch.equal(AutoModelForCausalLM.load_low_bit(tmp_path / "packed")(IDS).logits, logits)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@given(
    tokens=st.sampled_from([1, 2, 7, 50, 300]),
    per_token=st.integers(1, 4),
    threads=st.sampled_from([1, 2, 5]),
)
def test_the_kernel_matches_its_plain_twin_and_ignores_the_batch(
    isa, experts_of, family, tokens, per_token, threads
):
    experts, inputs = experts_of(family), torch.randn(tokens, 136)
    shares, chosen = torch.rand(tokens, 4).topk(per_token)
    experts.describe(per_token)
    torch.set_num_threads(threads)
    output = experts(inputs, chosen, shares)
    assert typical_error(output, experts.one_by_one(inputs, chosen, shares)) < 2e-3
    assert torch.equal(experts(inputs[-1:], chosen[-1:], shares[-1:]), output[-1:])


@pytest.fixture(scope="module")
def experts_of():
    sizes = {
        "qwen3_moe": {},
        "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 37},
    }
    return {
        family: low_bit_model(family, **fields).model.layers[0].mlp.experts
        for family, fields in sizes.items()
    }.get


def test_gradients_pass_through_experts(monkeypatch):
    def gradient(model):
        embeddings = model.get_input_embeddings()(IDS).detach().requires_grad_()
        model(inputs_embeds=embeddings, labels=IDS).loss.backward()
        return embeddings.grad[:, :-1]

    def round_but_pass_gradients(weight, inputs, as_rounded=reference.as_rounded):
        return inputs + (as_rounded(weight, inputs) - inputs).detach()

    monkeypatch.setattr(reference, "as_rounded", round_but_pass_gradients)
    check_within_noise(low_bit_model("mixtral", num_experts_per_tok=4), gradient)


def test_dense_and_sparse_layers_are_both_fused_and_router_logits_still_come():
    model = low_bit_model("qwen3_moe", mlp_only_layers=[0])
    check_within_noise(model)
    assert all(last_call_was_fused(model))
    assert model(IDS, output_router_logits=True).router_logits[0].shape == (80, 12)


def test_experts_can_stay_in_float(tmp_path, tokenizer):
    original = float_model("mixtral")
    original.save_pretrained(tmp_path)
    options = {"modules_to_not_convert": ["0.mlp.experts"], "tokenizer": tokenizer}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True, **options)
    assert torch.equal(
        model.model.layers[0].mlp.experts.gate_up_proj,
        original.model.layers[0].mlp.experts.gate_up_proj,
    )
    assert [layer.fused for layer in explain(model).layers] == [False, True]


DBRX = {"ffn_hidden_size": 72, "moe_num_experts": 4, "moe_top_k": 2}
# Experts that lack transformers' common form, or add to it.
OTHER_MIXTURES = {
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 64},
    "jetmoe": {"num_local_experts": 4, "kv_channels": 32, "head_dim": ...},
    "dbrx": {
        "d_model": 136,
        "head_dim": ...,
        "ffn_config": DBRX,
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
    },
    "ergo": {
        "head_dim": 34,
        "num_dense_blocks": 0,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 72,
    },
}


@pytest.mark.parametrize("family", OTHER_MIXTURES)
def test_experts_of_other_forms_are_packed(tmp_path, tokenizer, family, monkeypatch):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a later transformers")
    original = float_model(family, num_hidden_layers=1, **OTHER_MIXTURES[family])
    original.to(torch.bfloat16).save_pretrained(tmp_path / "float")
    monkeypatch.setattr(StackView, "materialize", None)  # the kernels multiply them
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", ".*not one of the fused families")
        model = AutoModelForCausalLM.from_pretrained(
            tmp_path / "float", load_in_4bit=True, tokenizer=tokenizer
        )
    report = explain(model)
    assert sum(w.nbytes for w in report.weights if "int" in w.format) > 0.9 * report.nbytes
    assert any(len(weight.shape) == 3 for weight in report.weights)
    for name, values in lowbit_llm.dequantize(model).state_dict().items():
        expected = original.state_dict()[name].float()
        assert (values - expected).norm() <= 0.1 * expected.norm(), name
    check_within_noise(model)
    model.save_low_bit(tmp_path / "packed")
    loaded = AutoModelForCausalLM.load_low_bit(tmp_path / "packed")
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)


def test_an_earlier_save_with_such_experts_in_float_opens(tmp_path):
    options = {"modules_to_not_convert": [".experts"]}
    model = low_bit_model("llama4_text", 0, options, **OTHER_MIXTURES["llama4_text"])
    model.save_low_bit(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["modules_to_not_convert"] = []
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert torch.equal(AutoModelForCausalLM.load_low_bit(tmp_path)(IDS).logits, model(IDS).logits)


def test_what_stays_in_float_is_named():
    module = torch.nn.ModuleDict(
        {"gate": torch.nn.Linear(64, 64), "mix": torch.nn.Bilinear(8, 8, 8)}
    )
    with pytest.warns(UserWarning, match="stay in float32, such as mix.weight"):
        lowbit_llm.optimize_model(module, "sym_int8")
    assert [weight.format for weight in explain(module).weights] == ["sym_int8"]  # it is no router


def test_qwen35(tmp_path, tokenizer):
    heads = {
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }
    float_model(
        "qwen3_5_text", layer_types=["linear_attention", "full_attention"], **heads
    ).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True, tokenizer=tokenizer)
    check_within_noise(model)
    assert lowbit_llm.verify(model, long_tokens=128).passed


def test_gemma3_with_vision_fuses_its_text_layers(tmp_path, tokenizer):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 80,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    vision = transformers.SiglipVisionConfig(**sizes, image_size=16, patch_size=4)
    marks = {"image_token_index": 260, "boi_token_index": 261, "eoi_token_index": 262}
    config = transformers.Gemma3Config(
        text_config=float_model("gemma3_text").config,
        vision_config=vision,
        mm_tokens_per_image=4,
        **marks,
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    model = lowbit_llm.AutoModelForImageTextToText.from_pretrained(
        tmp_path, load_in_4bit=True, tokenizer=tokenizer
    )
    stock, ids = (
        lowbit_llm.dequantize(model),
        torch.cat((IDS[:1, :5], torch.full((1, 4), 260), IDS[:1, 5:]), dim=1),
    )
    picture = {
        "input_ids": ids,
        "pixel_values": torch.randn(1, 3, 16, 16),
        "token_type_ids": (ids == 260).long(),
    }
    for inputs in ({"input_ids": IDS}, picture):
        assert typical_error(model(**inputs).logits, stock(**inputs).logits) < 0.05
        assert last_call_was_fused(model) == [True, True]
    generated = model.generate(
        **picture, max_new_tokens=3, output_logits=True, return_dict_in_generate=True
    )
    assert all(last_call_was_fused(model))
    whole = generated.sequences[:, :-1]
    expected = stock(
        **picture | {"input_ids": whole, "token_type_ids": (whole == 260).long()}
    ).logits[:, -1]
    assert typical_error(generated.logits[-1], expected) < 0.05
