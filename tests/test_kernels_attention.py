"""Native attention against a float64 reference on the cache's own rounded keys and values."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from tiny import relative_error

from lowbit_llm.kernels import attention as kernels
from lowbit_llm.kernels.pages import Pages, PageShape


def reference_attention(queries, keys, values, scale, window, soft_cap):
    """queries [tokens, heads, size] are the last of keys and values [kv_heads, length, size]."""
    group = queries.shape[1] // len(keys)
    keys, values = (states.double().repeat_interleave(group, 0) for states in (keys, values))
    scores = queries.double().transpose(0, 1) @ keys.mT * scale
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    positions = torch.arange(keys.shape[1])
    distance = positions[-len(queries) :, None] - positions
    hidden = (distance < 0) | (distance >= (window or len(positions)))
    return (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ values).transpose(0, 1).float()


@given(
    size=st.sampled_from([16, 64, 80, 96, 128, 256]),
    kv_heads=st.integers(1, 3),
    group=st.sampled_from([1, 2, 3, 5, 7, 16]),
    past=st.sampled_from([0, 1, 43, 63, 64, 65, 255, 256, 257, 600]),
    tokens=st.sampled_from([1, 2, 5, 6, 7, 20, 49, 70]),
    window=st.sampled_from([0, 0, 1, 24, 64, 300]),
    soft_cap=st.sampled_from([0, 0, 2.5, 50]),
    int8=st.booleans(),
)
@example(size=64, kv_heads=1, group=50, past=520, tokens=2, window=0, soft_cap=0, int8=False)
def test_matches_the_reference_and_ignores_chunks_and_threads(
    isa, size, kv_heads, group, past, tokens, window, soft_cap, int8
):
    pages = Pages(PageShape(2, kv_heads, size, int8))
    keys, values = torch.randn(2, past + tokens, kv_heads, size)
    queries, options = (
        2 * torch.randn(tokens, kv_heads * group, size),
        (size**-0.5, window, soft_cap),
    )
    kernels.append([pages], 1, [0], [past + tokens], keys, values)
    cached = [pages.read(1, past + tokens, field) for field in (0, 1)]
    for stored, given_states in zip(cached, (keys, values), strict=True):
        states = given_states.transpose(0, 1)
        half_step = states.abs().amax(-1, keepdim=True) / 253.9
        assert (
            ((stored - states).abs() <= half_step).all()
            if int8
            else stored.equal(states.half().float())
        )

    together = kernels.attend([pages], 1, [past], [tokens], queries, *options)
    expected = reference_attention(queries, *cached, *options)
    torch.testing.assert_close(together, expected, atol=2e-5, rtol=0)
    for threads, token in ((1, 0), (2, tokens // 2), (5, tokens - 1)):
        torch.set_num_threads(threads)
        alone = kernels.attend(
            [pages], 1, [past + token], [1], queries[token : token + 1], *options
        )
        assert torch.equal(alone[0], together[token])


@given(
    sizes=st.sampled_from([(64, 64), (128, 128), (192, 128)]),
    group=st.sampled_from([1, 3, 16]),
    past=st.sampled_from([0, 43, 64, 257, 600]),
    tokens=st.sampled_from([1, 5, 7, 49, 70]),
    window=st.sampled_from([0, 0, 24, 300]),
    bits=st.sampled_from([4, 8]),
    soft_cap=st.sampled_from([0, 0, 2.5]),
)
@example(sizes=(512, 512), group=7, past=250, tokens=9, window=0, bits=8, soft_cap=0)
def test_attention_in_integers(isa, sizes, group, past, tokens, window, bits, soft_cap):
    shape, length = PageShape(2, 2, sizes[0], False, sizes[1], packed_bits=bits), past + tokens
    pages, in_torch = Pages(shape), Pages(shape)
    given_states = [torch.randn(length, 2, size) for size in sizes]
    queries = 2 * torch.randn(tokens, 2 * group, sizes[0])
    options = sizes[0] ** -0.5, window, soft_cap
    kernels.append([pages], 1, [0], [length], *given_states)
    in_torch.reserve(0, length, 0)
    in_torch.write(1, 0, *given_states)
    cached = [pages.read(1, length, field) for field in (0, 1)]
    for field, states in enumerate(each.transpose(0, 1) for each in given_states):
        assert torch.equal(cached[field], shape.as_stored(states, field))

    together = kernels.attend([pages], 1, [past], [tokens], queries, *options)
    # Queries and the softmax's weights are rounded to int8.
    assert relative_error(together, reference_attention(queries, *cached, *options)) < 0.025
    shape.clear_after(in_torch.pages[-1], length)
    for threads, token in ((1, 0), (2, tokens // 2), (5, tokens - 1)):
        torch.set_num_threads(threads)
        alone = kernels.attend(
            [in_torch], 1, [past + token], [1], queries[token : token + 1], *options
        )
        assert torch.equal(alone[0], together[token])


@pytest.mark.parametrize("sizes", [(64, 64), (192, 128)])
@pytest.mark.parametrize("bits, limit", [(4, 0.13), (8, 0.008)])
def test_what_packed_pages_lose(isa, sizes, bits, limit):
    pages = Pages(PageShape(1, 2, sizes[0], False, sizes[1], packed_bits=bits))
    given_states = [torch.randn(100, 2, size) for size in sizes]
    kernels.append([pages], 0, [0], [100], *given_states)
    for field, states in enumerate(given_states):
        assert relative_error(pages.read(0, 100, field), states.transpose(0, 1)) < limit


@pytest.mark.filterwarnings("ignore:This model has")
@pytest.mark.parametrize("int8, bits", [(False, 0), (True, 0), (False, 4), (False, 8)])
def test_what_lies_past_the_end_of_the_cache_is_never_used(isa, int8, bits):
    pages, states = Pages(PageShape(1, 1, 64, int8, packed_bits=bits)), torch.randn(10, 1, 64)
    kernels.append([pages], 0, [0], [10], states, states)
    clean = kernels.attend([pages], 0, [0], [10], states, 0.1)
    garbage = torch.full((54, 1, 64), float("nan"))
    kernels.append([pages], 0, [10], [54], garbage, garbage)
    assert torch.equal(kernels.attend([pages], 0, [0], [10], states, 0.1), clean)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("size", [1e-20, 1, -1e20])
def test_equal_weights_on_the_largest_codes_do_not_overflow(isa, bits, size):
    pages, values = Pages(PageShape(1, 1, 64, False, packed_bits=bits)), torch.zeros(300, 1, 64)
    values[..., 0] = size  # once rotated, every code is the lowest
    kernels.append([pages], 0, [0], [300], torch.zeros_like(values), values)
    output = kernels.attend([pages], 0, [0], [300], torch.randn(300, 1, 64), 1)
    torch.testing.assert_close(output / size, values / size, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:This model has")
@pytest.mark.parametrize("bits", [0, 4, 8])
@pytest.mark.parametrize("field", [0, 1])
def test_a_nan_in_the_cache_reaches_every_token_that_sees_it(isa, bits, field):
    pages, states = Pages(PageShape(1, 1, 64, False, packed_bits=bits)), torch.randn(2, 300, 1, 64)
    states[field, 70] = torch.nan
    kernels.append([pages], 0, [0], [300], *states)
    assert kernels.attend([pages], 0, [0], [300], torch.randn(300, 1, 64), 0.1)[70:].isnan().all()


def test_huge_keys_saturate_instead_of_becoming_infinite(isa):
    pages, states = Pages(PageShape(1, 1, 16, False)), torch.full((1, 1, 16), -1e9)
    with pytest.warns(UserWarning, match="outside the range of the float16"):
        kernels.append([pages], 0, [0], [1], states, states)
    assert (pages.read(0, 1, 0) == -65504).all()


@pytest.mark.parametrize("place", [0, 63])
@pytest.mark.parametrize("bits", [0, 4, 8])
def test_an_integer_cache_keeps_a_nan(isa, place, bits):
    pages, states = Pages(PageShape(1, 1, 64, not bits, packed_bits=bits)), torch.ones(1, 1, 64)
    states[0, 0, place] = torch.nan
    kernels.append([pages], 0, [0], [1], states, states)
    assert pages.read(0, 1, 1)[0, 0, place].isnan()


def test_reading_past_the_pages_is_refused():
    with pytest.raises(ValueError, match="does not hold"):
        kernels.attend([Pages(PageShape(1, 1, 64, False))], 0, [0], [1], torch.randn(1, 1, 64), 1)
