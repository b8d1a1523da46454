"""Qwen's multi-token-prediction layers, against plain float computations."""

import json

import pytest
import torch
import torch.nn.functional as F
from hybrids import hybrid_model, save_with_mtp
from safetensors.torch import load_file, save_file
from tiny import random_ids, relative_error
from transformers import DynamicCache

import lowbit_llm
from lowbit_llm import AutoModelForCausalLM, AutoModelForImageTextToText
from lowbit_llm.devices.operations import decode
from lowbit_llm.generation.mtp import mtp_layer_of
from lowbit_llm.nn.cache_argument import CACHE_ARGUMENT

IDS = random_ids(1, 40)
OPTIONS = {"load_in_low_bit": "sym_int8"}


def plain_join(joint, embeddings, hidden):
    *norms, projection = joint.values()
    pairs = zip((embeddings, hidden), norms, strict=True)
    return torch.cat([F.rms_norm(x, w.shape, 1 + w, 1e-6) for x, w in pairs], -1) @ projection.T


def predict(mtp_layer, embeddings, hidden):
    cache = {CACHE_ARGUMENT: DynamicCache(config=mtp_layer.block.config)}
    inputs = mtp_layer.join(embeddings, hidden)
    return mtp_layer.block(inputs_embeds=inputs, use_cache=True, **cache).last_hidden_state


@pytest.mark.parametrize(
    "family, wrapped, auto_class",
    [
        ("qwen3_5_text", True, AutoModelForImageTextToText),
        ("qwen3_5_moe_text", True, AutoModelForCausalLM),
        ("qwen3_next", False, AutoModelForCausalLM),
    ],
)
@torch.no_grad()
def test_the_layer_is_read_guesses_and_is_saved(tmp_path, tokenizer, family, wrapped, auto_class):
    block, joint = save_with_mtp(family, tmp_path / "float", tokenizer, wrapped)
    model = auto_class.from_pretrained(tmp_path / "float", **OPTIONS)
    mtp_layer = mtp_layer_of(model)
    for name, values in lowbit_llm.dequantize(mtp_layer.block).state_dict().items():
        assert "embed" in name or relative_error(values, block.state_dict()[name]) < 0.11, name

    # With no embedding the hidden states alone count, which are otherwise a small part.
    embeddings, hidden = torch.randn(2, 1, 7, 128)
    for pair in ((embeddings, hidden), (embeddings * 0, hidden)):
        assert relative_error(mtp_layer.join(*pair), plain_join(joint, *pair)) < 0.03

    output = model(IDS, output_hidden_states=True)
    inputs = model.get_input_embeddings()(IDS[:, 1:]), output.hidden_states[-1][:, :-1]
    predicted = predict(mtp_layer, *inputs)
    expected = block(inputs_embeds=plain_join(joint, *inputs)).last_hidden_state
    assert relative_error(predicted, expected) < 0.03
    guesses = model.get_output_embeddings()(predicted).argmax(-1)
    assert (guesses == output.logits[:, 1:].argmax(-1)).float().mean() > 0.7

    model.save_low_bit(tmp_path / "saved")
    loaded = auto_class.load_low_bit(tmp_path / "saved")
    assert torch.equal(predict(mtp_layer_of(loaded), *inputs), predicted)


@pytest.mark.filterwarnings("ignore:.*stay in float32")
def test_a_quantized_checkpoints_layer_is_scaled(tmp_path, tokenizer):
    block, joint = save_with_mtp("qwen3_5_text", tmp_path, tokenizer)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [n for n in tensors if n.endswith(("_proj.weight", "fc.weight"))]:
        tensors[f"{name}_scale"] = scale = tensors[name].abs().amax(1, keepdim=True) / 448
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.warns(UserWarning, match="sym_int8"):
        mtp_layer = mtp_layer_of(AutoModelForCausalLM.from_pretrained(tmp_path))
    assert relative_error(decode(mtp_layer.projection), joint["fc.weight"]) < 0.04
    weights = (each.layers[0].mlp.up_proj.weight for each in (mtp_layer.block, block))
    assert relative_error(*weights) < 0.04


def test_a_saved_joint_may_be_in_float_and_must_fit(tmp_path, tokenizer):
    _, joint = save_with_mtp("qwen3_5_text", tmp_path / "float", tokenizer)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "float", **OPTIONS)
    model.save_low_bit(tmp_path / "saved")
    path, inputs = tmp_path / "saved/mtp/joint.safetensors", torch.randn(2, 7, 128)
    norms = {name: norm.clone() for name, norm in load_file(path).items() if "norm" in name}

    def reopened(projection):
        path.unlink()
        save_file(norms | {"eh_proj.weight": projection}, path)
        return mtp_layer_of(AutoModelForCausalLM.load_low_bit(tmp_path / "saved"))

    assert torch.equal(
        reopened(joint["fc.weight"]).join(*inputs), mtp_layer_of(model).join(*inputs)
    )
    with pytest.raises(ValueError, match="prediction layer .* is damaged"):
        reopened(torch.ones(128, 128))


def test_a_checkpoint_without_the_layer_is_saved_and_does_not_draft(tmp_path):
    hybrid_model("qwen3_5_text").save_pretrained(tmp_path / "float")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "float", **OPTIONS)
    model.save_low_bit(tmp_path / "saved")
    for each in (model, AutoModelForCausalLM.load_low_bit(tmp_path / "saved")):
        with pytest.raises(ValueError, match="use_mtp needs"):
            mtp_layer_of(each)


def test_a_layer_that_cannot_be_read_does_not_stop_the_save(tmp_path, tokenizer):
    save_with_mtp("qwen3_5_text", tmp_path, tokenizer)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["mtp.layers.0.mlp.up_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    model = AutoModelForCausalLM.from_pretrained(tmp_path, **OPTIONS)
    with pytest.raises(ValueError, match="prediction layer .* is damaged.*up_proj"):
        model.generate(IDS, use_mtp=True, max_new_tokens=2)
    with pytest.warns(UserWarning, match="saved without its multi-token-prediction layer"):
        model.save_low_bit(tmp_path / "saved")
    loaded = AutoModelForCausalLM.load_low_bit(tmp_path / "saved")
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
