"""The runner of the ops against the model's forward."""

import gc

import pytest
import torch
from tiny import low_bit_model, random_ids
from tiny_families import KINDS

from lowbit_llm.generation.caches import growing_cache
from lowbit_llm.generation.runner import Piece, ProgramRunner, runner_for
from lowbit_llm.nn.stock_state import state_of
from lowbit_llm.ops import native

IDS = random_ids(1, 140)


@pytest.fixture
def native_calls(monkeypatch):
    """For each, whether it took token ids and whether it gave logits."""
    calls, call = [], native.call

    def recording(name, first_op, count, step):
        calls.append((bool(step.token_ids), bool(step.output)))
        call(name, first_op, count, step)

    monkeypatch.setattr(native, "call", recording)
    return calls


class Feeder:
    def __init__(self, model):
        self.cache = growing_cache(model)
        self.runner, self.state = runner_for(model, self.cache), state_of(self.cache)
        assert isinstance(self.runner, ProgramRunner)

    def piece(self, ids, keep=1, tentative=0):
        length = self.state.length + ids.shape[1]
        return Piece(self.cache, self.state, ids[0].tolist(), keep, tentative, length)

    @torch.no_grad()
    def feed(self, ids, **options):
        return self.runner.step([self.piece(ids, **options)])[0].logits

    def one_by_one(self, ids):
        return torch.cat([self.feed(token) for token in ids.split(1, dim=1)])


@pytest.mark.parametrize("kv_cache", ["float16", "int8"])
@pytest.mark.parametrize("family", KINDS)
def test_every_kind_has_the_bits_of_its_forward(family, kv_cache, native_calls):
    model = low_bit_model(family, options={"kv_cache": kv_cache})
    logits = Feeder(model).one_by_one(IDS)
    assert native_calls == [(family != "qwen4_moe_text", True)] * 140
    assert torch.equal(logits, model(IDS).logits[0])


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "qwen4_moe_text", "lfm2", "nemotron_h"])
def test_tentative_tokens_can_be_taken_back_in_any_number(family):
    model, wrong = low_bit_model(family), random_ids(1, 9, seed=1)
    feeder, expected, start = Feeder(model), model(IDS).logits[0], 0
    for right in (1, 2, 6, 1, 3, 40, 1, 1):
        drafted = torch.cat((IDS[:, start : start + right], wrong[:, : 9 - right % 7]), dim=1)
        count = drafted.shape[1]
        logits = feeder.feed(drafted, keep=count, tentative=count - 1)
        assert torch.equal(logits[:right], expected[start : start + right])
        assert feeder.state.rewind(start + right) == (start := start + right)
    assert torch.equal(feeder.feed(IDS[:, start:]), expected[-1:])


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text", "qwen3_next"])
@pytest.mark.parametrize("want_hidden", [False, True])
@torch.no_grad()
def test_pieces_that_share_a_step_keep_their_own_rows(family, want_hidden):
    model = low_bit_model(family)
    expected, hidden = model(IDS).logits[0], model.model(IDS).last_hidden_state[0]
    feeders, shapes = (
        [Feeder(model) for _ in range(4)],
        [(5, 40, 0), (70, 1, 1), (1, 9, 3), (9, 4, 4)],
    )
    pieces = []
    for feeder, (past, count, keep) in zip(feeders, shapes, strict=True):
        feeder.feed(IDS[:, :past])
        pieces.append(feeder.piece(IDS[:, past : past + count], keep))
    outputs = feeders[0].runner.step(pieces, [len(each.tokens) * want_hidden for each in pieces])
    for output, (past, count, keep) in zip(outputs, shapes, strict=True):
        assert torch.equal(output.logits, expected[past + count - keep : past + count])
        assert not want_hidden or torch.equal(output.hidden, hidden[past : past + count])


def double_by_hook(model):
    model.model.norm.register_forward_hook(lambda module, inputs, output: 2 * output)


def double_by_forward(model):
    forward = model.lm_head.forward
    model.lm_head.forward = lambda hidden: 2 * forward(hidden)


def add_a_bias(model):
    model.lm_head.bias = torch.nn.Parameter(torch.rand(model.config.vocab_size))


def make_the_head_float(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.materialize())


def make_the_embedding_float(model):
    table = model.model.embed_tokens
    table.weight = torch.nn.Parameter(table.weight.materialize(), requires_grad=False)


@pytest.mark.parametrize(
    "change",
    [double_by_hook, double_by_forward, add_a_bias, make_the_head_float, make_the_embedding_float],
)
def test_a_changed_embedding_norm_or_head_takes_effect(change):
    model, ids = low_bit_model(), IDS[:, :4]
    change(model)
    torch.testing.assert_close(Feeder(model).one_by_one(ids), model(ids).logits[0])


def test_it_keeps_its_weights_alive_and_follows_them_into_shared_memory():
    model, ids = low_bit_model(), IDS[:, :4]
    feeders, expected = [Feeder(model), Feeder(model)], model(ids).logits[0]
    model.share_memory()
    litter = [torch.full_like(parameter, 77) for parameter in model.parameters()]
    assert litter and torch.equal(feeders[0].one_by_one(ids), expected)
    feeder = Feeder(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    model(ids)  # parses the new weights, and forgets the old
    gc.collect()
    assert torch.equal(feeder.one_by_one(ids), expected)


@pytest.mark.parametrize("token", [-1, 10**6])
def test_a_foreign_token_is_refused_and_nothing_is_cached(token):
    model, ids = low_bit_model("qwen3_5_text"), IDS[:, :4]
    feeder = Feeder(model)
    first = feeder.one_by_one(ids[:, :2])
    with pytest.raises(IndexError, match=f"token id {token} is outside"):
        feeder.feed(torch.tensor([[token]]))
    assert torch.equal(torch.cat((first, feeder.one_by_one(ids[:, 2:]))), model(ids).logits[0])
