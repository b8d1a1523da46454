import gc

import pytest
import torch
from tiny import low_bit_model, random_ids

from lowbit_llm.kernels import recycling
from lowbit_llm.kernels.recycling import recycled_bytes


@pytest.fixture(autouse=True)
def kept(monkeypatch):
    gc.collect()  # or other tests' caches could be freed in the middle of these
    monkeypatch.setattr(recycling, "_kept", {})
    return lambda: [block for blocks in recycling._kept.values() for block in blocks]


def test_memory_is_reused_only_after_its_last_view(kept):
    block = recycled_bytes(4096)
    address, view = block.data_ptr(), block.view(torch.float16)[100:].detach()
    del block
    assert not kept()
    del view
    assert len(kept()) == 1
    assert recycled_bytes(4096).data_ptr() == address


def test_what_is_kept_stays_within_the_limit_at_mixed_sizes(kept, monkeypatch):
    monkeypatch.setattr(recycling, "KEPT_BYTES", 10_000)
    blocks = [recycled_bytes(size) for size in [100] * 200 + [3000] * 5]
    while blocks:
        blocks.pop()
        assert 0 < sum(map(len, kept())) <= 10_000
    assert {len(block) for block in kept()} == {100}


def test_memory_from_inference_mode_is_writable_outside_it(kept):
    with torch.inference_mode():
        recycled_bytes(64)
    assert len(kept()) == 1
    assert recycled_bytes(64).fill_(3).sum() == 192


@pytest.mark.parametrize("kv_cache", ["float16", "int8", "int4"])
def test_what_an_earlier_cache_left_changes_no_bit(kept, kv_cache):
    model, ids = low_bit_model("llama", kv_cache=kv_cache), random_ids(1, 70)
    expected = model(ids).logits
    stale = kept()
    for block in stale:
        block.fill_(-1)  # NaN, as keys, values and scales
    output = model(ids)
    pages = output.past_key_values.layers[0].batch.rows[0].pools[0].pages
    assert {page.data_ptr() for page in pages} == {block.data_ptr() for block in stale}
    assert torch.equal(output.logits, expected)
