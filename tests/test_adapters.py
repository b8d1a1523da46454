"""LoRA with stock PEFT: fused inference, gradients, switching, saving and merging."""

import copy
import warnings

import peft
import pytest
import torch
import transformers
from tiny import last_call_was_fused, logits_in_chunks, low_bit_model, random_ids, relative_error

import lowbit_llm
from lowbit_llm.devices import operations
from lowbit_llm.formats import reference
from lowbit_llm.formats.panels import random_weight
from lowbit_llm.formats.table import STORED_FORMATS

IDS = random_ids(1, 21)
TEXT = "The zorblat of Quux hums at 417 hertz, and only on Thursdays, said Captain Vellamy."


def lora(**options):
    defaults = {"r": 5, "lora_alpha": 5, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.LoraConfig(task_type="CAUSAL_LM", **defaults | options)


def adapted(family="llama", sizes=None, **options):
    return peft.get_peft_model(low_bit_model(family, **sizes or {}), lora(**options)).eval()


@torch.no_grad()
def logits(model):
    return model(IDS).logits


def by_peft(model):
    """A hook on every module keeps the layers on their own forwards."""
    handle = torch.nn.modules.module.register_module_forward_hook(lambda *_: None)
    try:
        return logits(model)
    finally:
        handle.remove()


@pytest.mark.parametrize(
    "family, options",
    [
        ("llama", {"r": 20, "sizes": {"intermediate_size": 600}}),
        ("gemma2", {"target_modules": ["v_proj", "down_proj"], "use_rslora": True}),
        ("phi3", {"rank_pattern": {"o_proj": 40}}),
    ],
    ids=["llama", "gemma2", "phi3"],
)
def test_the_fused_adapter_matches_peft_and_ignores_chunks(isa, family, options):
    model = adapted(family, **options)
    fused = logits(model)
    assert all(last_call_was_fused(model))
    torch.set_num_threads(3)
    assert torch.equal(logits_in_chunks(model, IDS, [9, 1, 1, 10]), fused)
    expected = by_peft(model)
    with model.disable_adapter():
        effect = relative_error(logits(model), expected)
    assert effect > 0.2 and relative_error(fused, expected) < 0.04


def test_every_change_to_an_adapter_shows_in_the_next_call():
    model = adapted(lora_dropout=0.5)
    layer = model.base_model.model.model.layers[0].mlp.up_proj
    changes = [
        lambda: (model.add_adapter("other", lora(r=3)), model.set_adapter("other"), model.eval()),
        lambda: model.base_model.set_adapter(["default", "other"]),
        lambda: layer.scale_layer(6),
        lambda: layer.lora_B["default"].weight.data.neg_(),
        lambda: layer.lora_A["other"].weight[1:].mul_(-4),
        lambda: model.base_model.disable_adapter_layers(),
    ]
    for change in changes:
        before = logits(model)
        with torch.no_grad():
            change()
        after = logits(model)
        assert all(last_call_was_fused(model)) and relative_error(after, before) > 0.15
        assert relative_error(after, by_peft(model)) < 0.04
    model.base_model.enable_adapter_layers()
    logits(model.train())
    assert not any(last_call_was_fused(model))


def test_dora_runs_by_peft():
    model = adapted(use_dora=True)
    assert torch.equal(logits(model), by_peft(model))
    assert "lora_magnitude_vector" in lowbit_llm.explain(model).layers[0].reason


@pytest.mark.parametrize("name", STORED_FORMATS)
def test_decoding_by_panels_and_the_input_gradient(isa, name):
    weight = random_weight(STORED_FORMATS[name], 37, 300, ordered=name.startswith("zero"))
    expected = reference.decode(weight)
    assert torch.equal(operations.decode(weight), expected)
    inputs, gradient = torch.randn(2, 3, 300, requires_grad=True), torch.randn(2, 3, 37)
    operations.linear(weight, inputs).backward(gradient)
    assert relative_error(inputs.grad, gradient @ expected) < 1e-6


@pytest.fixture(scope="module")
def trained(smol_folder, smol_tokenizer, tmp_path_factory):
    """A folder with an adapter that Trainer made, its loss, and the loss without it."""
    folder, ids = tmp_path_factory.mktemp("adapter"), smol_tokenizer.encode(TEXT)
    model = lowbit_llm.AutoModelForCausalLM.load_low_bit(smol_folder)
    before = loss_of(model, smol_tokenizer)
    torch.manual_seed(0)
    # Merging costs seconds per layer, so only a few are adapted, with every kind of projection.
    few = {"target_modules": r".*layers\.(12|18|24|29)\..*_proj", "init_lora_weights": True}
    model = peft.get_peft_model(model, lora(r=8, lora_alpha=8, **few))
    arguments = transformers.TrainingArguments(
        folder, max_steps=4, learning_rate=6e-3, gradient_checkpointing=True, disable_tqdm=True
    )
    data = [{"input_ids": ids, "labels": ids}]
    transformers.Trainer(model, arguments, train_dataset=data).train()
    model.save_pretrained(folder)
    return folder, loss_of(model.eval(), smol_tokenizer), before


@torch.no_grad()
def loss_of(model, tokenizer):
    ids = torch.tensor([tokenizer.encode(TEXT)])
    return model(ids, labels=ids).loss.item()


@pytest.mark.slow(40)
def test_training_lowers_the_loss_and_the_adapter_reloads(trained, smol, smol_tokenizer):
    folder, after, before = trained
    model = peft.PeftModel.from_pretrained(smol, folder)
    assert after < before - 1 and loss_of(model, smol_tokenizer) == after
    assert model.chat(smol_tokenizer, "Hi", max_new_tokens=4)[0] and all(last_call_was_fused(model))


@pytest.mark.slow(50)
def test_merging_keeps_the_gain_or_warns(trained, smol, smol_tokenizer, tmp_path):
    folder, after, before = trained
    with pytest.warns(UserWarning, match="merge_adapter"):
        narrow = peft.PeftModel.from_pretrained(copy.deepcopy(smol), folder).merge_and_unload()
    assert lowbit_llm.explain(narrow).nbytes == lowbit_llm.explain(smol).nbytes
    assert before - loss_of(narrow, smol_tokenizer) > 0.9 * (before - after)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        merged = lowbit_llm.merge_adapter(peft.PeftModel.from_pretrained(smol, folder))
    merged.save_low_bit(tmp_path)
    reloaded = lowbit_llm.AutoModelForCausalLM.load_low_bit(tmp_path, optimize_model="require")
    assert before - loss_of(reloaded, smol_tokenizer) > 0.9 * (before - after)
