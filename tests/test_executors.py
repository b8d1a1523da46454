"""Whole models on a stand-in device, alone and together with the CPU."""

import pytest
import stand_in
import torch
from tiny import (
    last_call_was_fused,
    logits_in_chunks,
    low_bit_model,
    random_ids,
    relative_error,
)
from tiny_families import KINDS

import lowbit_llm
from lowbit_llm.devices.probe import NATIVE
from lowbit_llm.devices.torch_ops import TorchOps
from lowbit_llm.loading.placement import place
from lowbit_llm.quantize.request import Placement

IDS = random_ids(1, 70)
SCORED = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}


@pytest.fixture
def device(monkeypatch):
    """Its multiplies are the CPU's, so that only the executor can cause a difference."""

    def linear(self, weight, inputs):
        if "copy" not in weight.derived:
            weight.derived["copy"] = weight.to(torch.device("cpu"))
        return NATIVE.linear(weight.derived["copy"], inputs.cpu()).to(inputs.device)

    monkeypatch.setattr(TorchOps, "linear", linear)
    return stand_in.device()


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
def test_the_twins_give_the_cpus_logits(device, family):
    model = low_bit_model(family, options={"kv_cache": "int8"} if family == "gemma2" else None)
    sizes = [62, 5] if family in ("gemma2", "glm_moe_dsa", "qwen4_moe_text") else [5, 2]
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
