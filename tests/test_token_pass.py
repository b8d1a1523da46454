"""The direct pass of one token against the model's forward."""

import gc

import pytest
import torch
from tiny import FAMILIES, low_bit_model, random_ids

from lowbit_llm.generation.steppers import FusedStepper, growing_cache
from lowbit_llm.kernels.token_pass import TokenPass

IDS = random_ids(1, 140)


@pytest.fixture
def passes(monkeypatch):
    """The tokens that took the direct pass."""
    tokens, run = [], TokenPass.run

    def recording(self, token, *arguments):
        tokens.append(token)
        return run(self, token, *arguments)

    monkeypatch.setattr(TokenPass, "run", recording)
    return tokens


def stepper_of(model):
    cache = growing_cache(model)
    assert FusedStepper.applies(model, cache)
    return FusedStepper(model, cache)


@torch.no_grad()
def one_by_one(stepper, ids):
    return torch.cat([stepper.feed(token) for token in ids.split(1, dim=1)])


@pytest.mark.parametrize("kv_cache", ["float16", "int8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_the_bits_of_its_forward(family, kv_cache, passes):
    model = low_bit_model(family, options={"kv_cache": kv_cache})
    assert torch.equal(one_by_one(stepper_of(model), IDS), model(IDS).logits[0])
    # Gemma scales its embedding.
    assert passes == ([] if family.startswith("gemma") else IDS[0].tolist())


@torch.no_grad()
def test_between_chunks_and_after_a_rewind():
    model = low_bit_model()
    stepper, expected = stepper_of(model), model(IDS).logits[0]
    stepper.feed(IDS[:, :60])
    assert torch.equal(one_by_one(stepper, IDS[:, 60:130]), expected[60:130])
    stepper.rewind(80)
    assert torch.equal(one_by_one(stepper, IDS[:, 50:55]), expected[50:55])
    assert torch.equal(stepper.feed(IDS[:, 55:70], keep=15), expected[55:70])
    assert torch.equal(one_by_one(stepper, IDS[:, 70:]), expected[70:])


def double_by_hook(model):
    model.model.norm.register_forward_hook(lambda module, inputs, output: 2 * output)


def double_by_forward(model):
    forward = model.lm_head.forward
    model.lm_head.forward = lambda hidden: 2 * forward(hidden)


def add_a_bias(model):
    model.lm_head.bias = torch.nn.Parameter(torch.rand(model.config.vocab_size))


def make_the_head_float(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.materialize())


@pytest.mark.parametrize(
    "change", [double_by_hook, double_by_forward, add_a_bias, make_the_head_float]
)
def test_a_module_that_does_more_is_called(change, passes):
    model, ids = low_bit_model(), IDS[:, :4]
    change(model)
    torch.testing.assert_close(one_by_one(stepper_of(model), ids), model(ids).logits[0])
    assert passes == []


def test_it_keeps_its_weights_alive():
    model, ids = low_bit_model(), IDS[:, :4]
    stepper, expected = stepper_of(model), model(ids).logits[0]
    ends = model.model.embed_tokens, model.model.norm, model.lm_head
    for parameter in torch.nn.ModuleList(ends).parameters():
        parameter.data = parameter.data.clone()
    model(ids)  # parses the new weights, and forgets the old
    gc.collect()
    assert torch.equal(one_by_one(stepper, ids), expected)


@pytest.mark.parametrize("token", [-1, 10**6])
def test_a_foreign_token_is_refused_and_nothing_is_cached(token):
    model, ids = low_bit_model(), IDS[:, :4]
    stepper = stepper_of(model)
    first = one_by_one(stepper, ids[:, :2])
    with pytest.raises(IndexError, match=f"token id {token} is outside"):
        one_by_one(stepper, torch.tensor([[token]]))
    assert torch.equal(torch.cat((first, one_by_one(stepper, ids[:, 2:]))), model(ids).logits[0])
