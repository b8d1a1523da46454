"""Layers step back to their own forward when they must, for that call only, and say why."""

import functools
import warnings

import pytest
import torch
from tiny import (
    float_model,
    last_call_was_fused,
    logits_in_chunks,
    low_bit_model,
    random_ids,
    relative_error,
)
from transformers import StaticCache

import lowbit_llm
from lowbit_llm.models.padding import as_padding_mask

IDS = random_ids(2, 20)
# What rounding activations does to these models is about 0.02.
NOISE = 0.05
# The way back meets every rounded activation a second time.
GRADIENT_NOISE = 2**0.5 * NOISE


@pytest.fixture
def model():
    return low_bit_model()


def test_hidden_states_are_fused_and_leave_the_next_call_fused(model, monkeypatch):
    plain, stock = model(IDS).logits, lowbit_llm.dequantize(model)
    output = model(IDS, output_hidden_states=True)
    assert torch.equal(output.logits, plain)
    expected = stock(IDS, output_hidden_states=True).hidden_states
    assert all(
        relative_error(a, b) < NOISE for a, b in zip(output.hidden_states, expected, strict=True)
    )
    monkeypatch.setattr(type(model.model.layers[0]), "forward", None)
    assert torch.equal(model(IDS).logits, plain)


def test_attentions(model):
    plain = model(IDS).logits
    model.set_attn_implementation("eager")
    expected = lowbit_llm.dequantize(model)(IDS, output_attentions=True).attentions
    actual = model(IDS, output_attentions=True).attentions
    assert all(relative_error(a, b) < NOISE for a, b in zip(actual, expected, strict=True))
    assert "attention weights" in str(lowbit_llm.explain(model))
    assert torch.equal(model(IDS).logits, plain)


def test_a_hook_is_called_and_only_its_layer_steps_back(model):
    plain, stock = model(IDS).logits, lowbit_llm.dequantize(model)
    handles = [
        each.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: -output)
        for each in (model, stock)
    ]
    assert relative_error(logits_in_chunks(model, IDS, [15, 4, 1]), stock(IDS).logits) < NOISE
    assert last_call_was_fused(model) == [True, False]
    handles[0].remove()
    assert torch.equal(model(IDS).logits, plain)


@pytest.mark.parametrize("path", ["", "model", "model.layers.0", "model.layers.1.mlp", "lm_head"])
def test_generate_calls_hooks(model, path):
    calls = []
    model.get_submodule(path).register_forward_hook(lambda *_: calls.append(1))
    model.generate(IDS, max_new_tokens=3, eos_token_id=None)
    assert len(calls) == 3


def test_custom_mask_and_then_a_fused_call_on_its_cache(model):
    stock, mask = lowbit_llm.dequantize(model), torch.ones(2, 1, 20, 20, dtype=torch.bool)
    ours, theirs = model(IDS, attention_mask=mask), stock(IDS, attention_mask=mask)
    assert relative_error(ours.logits, theirs.logits) < NOISE and not any(
        last_call_was_fused(model)
    )
    ours, theirs = (
        each(IDS[:, :3], past_key_values=output.past_key_values).logits
        for each, output in ((model, ours), (stock, theirs))
    )
    assert relative_error(ours, theirs) < NOISE and all(last_call_was_fused(model))


def test_a_mask_that_hides_cached_tokens(model):
    mask = torch.ones(2, 23, dtype=torch.long)
    mask[:, 5:15] = 0
    ours, theirs = (
        each(IDS[:, :3], attention_mask=mask, past_key_values=each(IDS).past_key_values).logits
        for each in (model, lowbit_llm.dequantize(model))
    )
    assert relative_error(ours, theirs) < NOISE


def test_packed_sequences(model):
    options = {"position_ids": torch.arange(10).repeat(2)[None], "use_cache": False}
    expected = lowbit_llm.dequantize(model)(IDS, **options).logits
    assert relative_error(model(IDS, **options).logits, expected) < NOISE


def test_inputs_embeds_are_fused_and_left_unchanged(model):
    embeddings = model.get_input_embeddings()(IDS)
    before = embeddings.clone()
    assert torch.equal(model(inputs_embeds=embeddings).logits, model(IDS).logits)
    assert torch.equal(embeddings, before)


def test_gradients_reach_the_input(model):
    gradients = []
    for each in (model, lowbit_llm.dequantize(model)):
        embeddings = each.get_input_embeddings()(IDS).detach().requires_grad_()
        each(inputs_embeds=embeddings, labels=IDS).loss.backward()
        gradients.append(embeddings.grad)
    assert relative_error(*gradients) < GRADIENT_NOISE


@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_pass_through_later_layers(model, checkpointing):
    gradients = []
    for each in (model, lowbit_llm.dequantize(model)):
        if checkpointing:
            each.train().gradient_checkpointing_enable()
        weight = each.model.layers[0].input_layernorm.weight.requires_grad_()
        each(IDS, labels=IDS).loss.backward()
        gradients.append(weight.grad)
    assert relative_error(*gradients) < GRADIENT_NOISE


def test_a_lora_adapter_is_applied(model):
    peft = pytest.importorskip("peft")
    plain, outputs = model(IDS).logits, []
    for each in (lowbit_llm.dequantize(model), model):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            target_modules=["v_proj"], layers_to_transform=[1], init_lora_weights=False
        )
        outputs.append(peft.get_peft_model(each, config)(IDS).logits)
    assert relative_error(outputs[1], outputs[0]) < NOISE < relative_error(outputs[1], plain)
    assert last_call_was_fused(model) == [True, False]


def test_edits_to_a_model_that_has_run_take_effect(model):
    model(IDS)
    other, layers = low_bit_model(seed=1, options={"low_bit": "sym_int4"}), model.model.layers
    edits = [
        lambda: layers[0].input_layernorm.weight.mul_(2),
        lambda: setattr(layers[0].input_layernorm.weight, "data", torch.rand(136)),
        lambda: setattr(layers[1], "mlp", other.model.layers[1].mlp),
        lambda: layers[0].mlp.load_state_dict(other.model.layers[0].mlp.state_dict()),
        lambda: setattr(
            layers[0].mlp.down_proj, "weight", torch.nn.Parameter(torch.randn(136, 200) / 14)
        ),
        lambda: layers.pop(1),
    ]
    for edit in edits:
        edit()
        assert relative_error(model(IDS).logits, lowbit_llm.dequantize(model)(IDS).logits) < NOISE


@pytest.mark.parametrize(
    "family, path, value",
    [
        ("llama", "layers.0.self_attn.scaling", 1.0),
        ("llama", "layers.1.input_layernorm.variance_epsilon", 4.0),
        ("mistral", "config.sliding_window", 5),
        ("smollm3", "layers.0.self_attn.use_rope", False),
        ("qwen3_moe", "layers.0.mlp.gate.norm_topk_prob", True),
        ("qwen3_5_text", "layers.0.linear_attn.norm.variance_epsilon", 1.0),
    ],
)
def test_an_edited_setting_takes_effect(family, path, value):
    model, (*owners, name) = low_bit_model(family), path.split(".")
    before = model(IDS).logits
    setattr(functools.reduce(getattr, owners, model.model), name, value)
    expected = lowbit_llm.dequantize(model)(IDS).logits
    assert relative_error(model(IDS).logits, expected) < relative_error(before, expected) / 2
    assert all(last_call_was_fused(model))


def test_unfused_layers_are_reported_once_at_load(tmp_path, tokenizer):
    float_model("apertus").save_pretrained(tmp_path / "apertus")
    float_model().save_pretrained(tmp_path / "llama")
    for name, options, count in [
        ("apertus", {}, 1),
        ("apertus", {"optimize_model": False}, 0),
        ("llama", {"modules_to_not_convert": ["1.mlp"]}, 1),
        ("llama", {}, 0),
    ]:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            lowbit_llm.AutoModelForCausalLM.from_pretrained(
                tmp_path / name, load_in_4bit=True, tokenizer=tokenizer, **options
            )(IDS)
        assert sum("are not fused" in str(each.message) for each in said) == count


def test_a_static_cache_is_used_as_given(model):
    cache = StaticCache(config=model.config, max_cache_len=32)
    assert (
        relative_error(logits_in_chunks(model, IDS, [12, 8], cache=cache), model(IDS).logits)
        < NOISE
    )


def test_optimize_model_off_agrees_within_rounding(model):
    fused = model(IDS).logits
    lowbit_llm.optimize_model(model, None, optimize_llm=False)
    assert relative_error(logits_in_chunks(model, IDS, [12, 7, 1]), fused) < NOISE
    assert {layer.reason for layer in lowbit_llm.explain(model).layers} == {"optimize_model is off"}


@pytest.mark.parametrize(
    "overrides, skipped, message",
    [
        ({}, ["layers.1.mlp.up_proj"], "model.layers.1 .* mlp.up_proj is not low-bit"),
        ({"hidden_act": "mish"}, None, "model.layers.0 .* Mish"),
        ({"head_dim": 24}, None, "model.layers.0 .* head size, 24"),
        ({"model_type": "apertus"}, None, "model.layers.0 .* apertus is not one of"),
    ],
)
def test_require_names_the_layer_and_the_reason(overrides, skipped, message):
    model = low_bit_model(**overrides, options={"modules_to_not_convert": skipped})
    expected = lowbit_llm.dequantize(model)(IDS).logits
    assert relative_error(logits_in_chunks(model, IDS, [12, 7, 1]), expected) < NOISE
    assert model.generate(IDS, max_new_tokens=2, eos_token_id=None).shape == (2, 22)
    with pytest.raises(ValueError, match=message):
        lowbit_llm.optimize_model(model, None, optimize_llm="require")


def test_other_models_of_the_class_are_untouched():
    bystander = float_model()
    before, sibling = bystander(IDS).logits, type(bystander)(bystander.config)
    lowbit_llm.optimize_model(sibling, "sym_int4")(IDS)
    assert torch.equal(bystander(IDS).logits, before)
    assert not hasattr(bystander, "save_low_bit") and not hasattr(
        bystander.config, "quantization_config"
    )


def test_an_empty_input_is_refused(model):
    with pytest.raises(ValueError, match="at least one token"):
        model(IDS[:, :0])


@pytest.mark.parametrize("sees_ahead", [False, True])
def test_a_vision_models_masks_are_checked_without_a_matrix_of_their_size(sees_ahead):
    causal = torch.ones(1, 1, 2048, 2048, dtype=torch.bool).tril()
    masks = {"full_attention": None, "sliding_attention": causal.triu(-23)}
    masks["sliding_attention"][0, 0, 2000, 2001] = sees_ahead
    with torch.profiler.profile(profile_memory=True) as profile:
        padding, ahead = as_padding_mask(masks, 24, 0, 2048)
    assert padding is None and (ahead is not None) == sees_ahead
    assert not sees_ahead or ahead.nonzero().tolist() == [[0, 2000, 1]]
    assert max(event.cpu_memory_usage for event in profile.events()) < causal.nbytes / 4
