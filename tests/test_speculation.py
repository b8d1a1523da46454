"""Drafts may change the time that a text takes, and nothing else."""

import copy

import pytest
import torch
from tiny import float_model, low_bit_model, random_ids
from tiny_families import KINDS

import lowbit_llm
from lowbit_llm.generation.draft_length import Acceptance, DraftPrice
from lowbit_llm.generation.drafters import PromptLookup

PROMPT = random_ids(1, 30).repeat(1, 2)
SAMPLING = {"do_sample": True, "temperature": 0.4, "top_p": 0.9, "repetition_penalty": 1.1}


pytestmark = pytest.mark.usefixtures("cheap_drafts")


def run(model, ids=PROMPT, **options):
    torch.manual_seed(3)
    options = {"max_new_tokens": 80, "eos_token_id": None} | options
    return model.generate(ids, return_dict_in_generate=True, output_logits=True, **options)


def assert_same(output, plain):
    assert torch.equal(output.sequences, plain.sequences)
    assert torch.equal(torch.stack(output.logits), torch.stack(plain.logits))
    assert output.past_key_values.get_seq_length() == plain.sequences.shape[1] - 1


@pytest.mark.parametrize(
    "family, sampling",
    [*((name, {}) for name in KINDS), ("llama", SAMPLING), ("qwen3_5_text", SAMPLING)],
)
def test_every_drafter_gives_the_same_logits_and_text(family, sampling):
    model = low_bit_model(family)
    plain = run(model, lookahead=0, **sampling)
    assert plain.speculation.drafted == 0
    assert_same(run(model, **sampling), plain)
    good = run(model, assistant_model=copy.deepcopy(model), **sampling)
    assert_same(good, plain)
    bad = run(model, assistant_model=float_model("qwen2", seed=9), **sampling)
    assert_same(bad, plain)
    assert bad.speculation.drafted > 0 and bad.speculation.accepted < 10
    assert sampling or good.speculation.accepted == good.speculation.drafted > 60


def test_a_text_can_end_at_any_place_in_a_draft():
    model = low_bit_model()
    twin, written = copy.deepcopy(model), run(model, lookahead=0).sequences[0, 60:]
    for place in range(14):
        for ending in ({"eos_token_id": int(written[place])}, {"max_new_tokens": place + 1}):
            plain = run(model, lookahead=0, **ending)
            assert_same(run(model, assistant_model=twin, **ending), plain)


def test_drafts_stop_at_the_rotary_boundary(tokenizer):
    factors = {"short_factor": [1.0] * 32, "long_factor": [4.0] * 32, "factor": 4.0}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 40, **factors}
    model = low_bit_model(rope_parameters=rope)
    options = {"max_new_tokens": 60, "eos_token_id": []}
    drafted = model.chat(tokenizer, "Hi", assistant_model=copy.deepcopy(model), **options)
    assert drafted == model.chat(tokenizer, "Hi", lookahead=0, **options)


def test_a_real_model_quotes_several_tokens_per_pass(smol, smol_tokenizer):
    text = "The lighthouse keeper counted eleven ships, two whales and one very lost pelican. " * 2
    replies = []
    for lookahead in (0, None):
        chat = lowbit_llm.Chat(smol, smol_tokenizer, lookahead=lookahead, max_new_tokens=40)
        replies.append([chat.send(f"Repeat this text: {text}"), chat.send("Once more, please.")])
    assert replies[0] == replies[1]
    assert chat.stats[0].speculation.acceptance_length > 2 and "per pass" in str(chat.stats[0])
    assert chat.stats[1].reused_tokens >= chat.stats[0].prompt_tokens


def test_lookup_prefers_the_longest_match_and_repeats_a_cycle():
    lookup, tokens = PromptLookup(), [1, 2, 3, 40, 41, 9, 2, 3, 50, 1, 2, 3]
    assert (lookup.evidence(tokens), lookup.draft(tokens, 2)) == (3, [40, 41])
    assert lookup.evidence([*tokens, 77]) == 0
    lookup, tokens = PromptLookup(), [7, 8, 7, 8]
    assert (lookup.evidence(tokens), lookup.draft(tokens, 5)) == (2, [7, 8, 7, 8, 7])


def test_draft_length_follows_acceptance_and_price():
    acceptance = Acceptance()
    for _ in range(20):
        acceptance.record(8, 4, 0)
    assert acceptance.best_length(8, 0.15, 11) == 0
    for _ in range(400):
        acceptance.record(0, 0, 0)
    assert acceptance.best_length(8, 0.15, 11) > 0
    for _ in range(20):
        acceptance.record(8, 11, 11)
    assert acceptance.best_length(8, 0.15, 11) == 11
    assert acceptance.best_length(8, 1.0, 11) == 0


def test_the_price_is_measured(monkeypatch):
    monkeypatch.undo()
    price = DraftPrice()
    assert price.of(1) == float("inf")
    price.record(1, 0, 1.0)
    for _ in range(5):
        price.record(1, 4, 3.0)
    assert price.of(1) == 0.5


def test_lookahead_that_cannot_apply_says_so(tokenizer):
    model = low_bit_model()
    for options in ({"num_beams": 2}, {"do_sample": True, "num_return_sequences": 2}):
        with pytest.warns(UserWarning, match="lookahead was not applied"):
            model.generate(PROMPT, max_new_tokens=3, lookahead=4, **options)
    with pytest.raises(ValueError, match="no beams"):
        model.chat(tokenizer, "Hi", lookahead=4, num_beams=2)
    for lookahead in (-1, 1000, "4", True):
        with pytest.raises(ValueError, match="lookahead must be"):
            model.generate(PROMPT, max_new_tokens=3, lookahead=lookahead)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_unfused_models_draft_only_when_asked(family):
    model = low_bit_model(family, options={"optimize_llm": False})
    plain = run(model, max_new_tokens=20)
    assert not hasattr(plain, "speculation")
    drafted = run(model, max_new_tokens=20, lookahead=5, assistant_model=copy.deepcopy(model))
    assert drafted.speculation.accepted > 10 and torch.equal(drafted.sequences, plain.sequences)


def test_use_mtp_without_such_a_layer_is_refused():
    with pytest.raises(ValueError, match="multi-token-prediction layer"):
        low_bit_model().generate(PROMPT, max_new_tokens=3, use_mtp=True)
