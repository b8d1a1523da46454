"""A position's logits depend only on the tokens up to it."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import last_call_was_fused, logits_in_chunks, low_bit_model, random_ids
from tiny_families import KINDS
from transformers import DynamicCache

cached_model = functools.cache(
    lambda family, kv_cache: low_bit_model(family, options={"kv_cache": kv_cache})
)


@st.composite
def feeds(draw, longest):
    """A length, how much padding lies on each side of it in a batch, and chunk sizes."""
    length = draw(st.sampled_from([n for n in (2, 7, 43, 64, 65, 130, 270) if n <= longest]))
    left, right = draw(st.integers(0, 9)), draw(st.integers(0, 9))
    cuts = sorted(draw(st.sets(st.integers(1, left + length + right - 1), max_size=5)))
    edges = [0, *cuts, left + length + right]
    return length, left, right, [end - start for start, end in zip(edges, edges[1:], strict=False)]


def check_feed(model, length, left, right, sizes, threads):
    batch = random_ids(2, left + length + right, seed=length)
    ids, mask = batch[:1, left : left + length], torch.ones_like(batch)
    mask[0, :left] = mask[0, left + length :] = 0
    torch.set_num_threads(2)
    whole = model(ids, use_cache=False).logits
    assert all(last_call_was_fused(model)) and whole.isfinite().all()

    torch.set_num_threads(threads)
    singles = min(length - 1, 12)
    assert torch.equal(logits_in_chunks(model, ids, [length - singles] + [1] * singles), whole)
    padded = logits_in_chunks(model, batch, sizes, mask)
    assert torch.equal(padded[:1, left : left + length], whole)


@pytest.mark.parametrize("family", KINDS)
@settings(max_examples=7)
@given(
    feed=feeds(270),
    threads=st.sampled_from([1, 2, 5]),
    kv_cache=st.sampled_from(["float16", "int8", "int4"]),
)
def test_tiny_models(isa, family, feed, threads, kv_cache):
    check_feed(cached_model(family, kv_cache), *feed, threads)


@pytest.mark.parametrize(
    "family, low_bit",
    [("llama", "int4"), ("phi3", "asym_int4"), ("glm4", "int6"), ("gemma2", "sym_int8")],
)
def test_tiny_models_wide_enough_to_gate_a_prompt_group_by_group(isa, family, low_bit):
    """Single tokens, and five threads, make whole rows of gate and up instead."""
    model = low_bit_model(family, options={"low_bit": low_bit}, intermediate_size=576)
    check_feed(model, 43, 3, 2, [20, 28], 5)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_real_model(smol, threads):
    check_feed(smol, 270, 5, 3, [1, 2, 70, 200, 5], threads)


@pytest.mark.slow(15)
def test_real_model_on_each_instruction_set(isa, smol):
    check_feed(smol, 14, 2, 1, [3, 9, 5], 5)


def test_token_by_token_from_the_start_in_a_cache_of_the_users():
    model, ids = cached_model("gemma3_text", "float16"), random_ids(1, 300)
    stepwise = logits_in_chunks(model, ids, [1] * 300, cache=DynamicCache(config=model.config))
    assert torch.equal(stepwise, model(ids).logits)


@pytest.mark.parametrize("tied", [False, True])
def test_with_a_head_that_stays_in_float(tied):
    options = {"modules_to_not_convert": ["lm_head"]}
    check_feed(low_bit_model(options=options, tie_word_embeddings=tied), 43, 3, 2, [20, 28], 1)
