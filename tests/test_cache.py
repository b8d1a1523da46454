import copy
import pickle

import pytest
import torch
from tiny import float_model, low_bit_model, random_ids, relative_error
from transformers import Cache

import lowbit_llm
from lowbit_llm.kernels import attention
from lowbit_llm.kernels.chunks import CHUNK_TOKENS
from lowbit_llm.ops import native

IDS = random_ids(2, 150)


@pytest.fixture(scope="module")
def model():
    return low_bit_model("gemma3_text")


def continuation(model, cache, start, ids=IDS):
    return model(ids[:, start:], past_key_values=cache).logits


def test_growing_leaves_earlier_pages_in_place(model):
    cache = model(IDS[:, :70]).past_key_values
    pages = cache.layers[0].batch.rows[0].pools[0].pages
    before = [page.data_ptr() for page in pages]
    continuation(model, cache, 70)
    assert isinstance(cache, Cache) and cache.get_seq_length() == 150
    assert [page.data_ptr() for page in pages[:2]] == before and len(pages) == 3


@pytest.mark.parametrize("kept", [0, 1, 64, 100, 149])
def test_crop_also_past_a_sliding_window(model, kept):
    output = model(IDS)
    output.past_key_values.crop(kept - 150)
    assert torch.equal(continuation(model, output.past_key_values, kept), output.logits[:, kept:])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_copies_go_their_own_ways(model, clone):
    other = torch.cat((IDS[:, :70], random_ids(2, 30, seed=1)), dim=1)
    cache = model(IDS[:, :70]).past_key_values
    twin = clone(cache)
    continuation(model, twin, 70, other[:, :90])
    assert torch.equal(continuation(model, cache, 70), model(IDS).logits[:, 70:])
    assert torch.equal(continuation(model, twin, 90, other), model(other).logits[:, 90:])


def test_rows_can_be_repeated_and_selected(model):
    cache = model(IDS[:, :70]).past_key_values
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 2]))
    chosen = torch.cat((IDS[[1, 0, 1], :70], random_ids(3, 9)), dim=1)
    assert torch.equal(continuation(model, cache, 70, chosen), model(chosen).logits[:, 70:])
    with pytest.raises(ValueError, match="3 sequences and the input 2"):
        continuation(model, cache, 70)


def test_keys_and_values_read_as_transformers_has_them():
    model = low_bit_model()
    ours, theirs = (
        each(IDS).past_key_values.layers[1] for each in (model, lowbit_llm.dequantize(model))
    )
    assert (
        relative_error(ours.keys, theirs.keys) < 0.05
        and relative_error(ours.values, theirs.values) < 0.05
    )


def zero_by_index(layer):
    layer.values[:, :, :10] = 0


def zero_a_view_after_reading_keys(layer):
    view = layer.values[:, :, :10]
    assert layer.keys.any()
    view.data.zero_()


def zero_by_assigning(layer):
    layer.values = layer.values * (torch.arange(70) >= 10)[:, None]


@pytest.mark.parametrize("edit", [zero_by_index, zero_a_view_after_reading_keys, zero_by_assigning])
@torch.no_grad()
def test_a_write_to_the_cache_takes_effect_and_spares_its_copies(edit):
    model, continued = low_bit_model(), []
    for each in (lowbit_llm.dequantize(model), model):
        cache = each(IDS[:, :70]).past_key_values
        untouched = copy.deepcopy(cache)
        edit(cache.layers[0])
        continued.append(continuation(each, cache, 70))
    plain = model(IDS).logits[:, 70:]
    assert not cache.layers[0].values[:, :, :10].any()
    assert relative_error(continued[1], continued[0]) < 0.05 < relative_error(continued[1], plain)
    assert torch.equal(continuation(model, untouched, 70), plain)


@pytest.mark.parametrize("name, share, error", [("int8", 70, 0.05), ("int4", 38, 0.3)])
def test_integer_caches_are_smaller_and_stay_close(name, share, error):
    outputs = [low_bit_model(options={"kv_cache": kind})(IDS) for kind in ("float16", name)]
    wide, narrow = (
        out.past_key_values.layers[0].batch.rows[0].pools[0].pages[0].nbytes for out in outputs
    )
    assert wide == 2 * 2 * 2 * 64 * 64 * 2 and narrow / wide == share / 128
    assert 0 < relative_error(outputs[1].logits, outputs[0].logits) < error


def test_heads_that_int4_cannot_hold_keep_int8_and_say_so():
    with pytest.warns(UserWarning, match="keep their cache in int8"):
        logits = low_bit_model(head_dim=48, options={"kv_cache": "int4"})(IDS).logits
    assert torch.equal(logits, low_bit_model(head_dim=48, options={"kv_cache": "int8"})(IDS).logits)


def test_a_cache_of_another_shape_is_refused(model):
    with pytest.raises(ValueError, match="this model returned"):
        model(IDS, past_key_values=low_bit_model("mistral")(IDS).past_key_values)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_an_interrupt_is_seen_between_layers_and_leaves_the_cache_as_it_was(family, monkeypatch):
    model, ids = low_bit_model(family), random_ids(1, 700)
    cache, honest, calls = model(ids[:, :30]).past_key_values, native.call, []

    def interrupted(name, first_op, count, step):
        calls.append((count, step.sequences[0].tokens))
        if len(calls) == 4:
            raise KeyboardInterrupt
        honest(name, first_op, count, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(native, "call", interrupted)
        continuation(model, cache, 30, ids)
    layers = [len(each.ops) for each in model.model.fusion_plan().segments.values()]
    assert [count for count, _ in calls] == layers * 2
    assert all(tokens <= CHUNK_TOKENS for _, tokens in calls)
    assert torch.equal(continuation(model, cache, 30, ids), model(ids).logits[:, 30:])


@pytest.mark.parametrize("padded", [False, True])
def test_other_families_use_native_attention_where_it_applies(monkeypatch, padded):
    model, honest, calls = low_bit_model("apertus"), attention.attend, []
    monkeypatch.setattr(attention, "attend", lambda *args: calls.append(1) or honest(*args))
    mask = torch.ones(2, 20, dtype=torch.long)
    mask[0, :5] = int(not padded)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(IDS[:, :20], attention_mask=mask, eos_token_id=None, **options)
    mask = torch.nn.functional.pad(mask, (0, 4), value=1)
    expected = lowbit_llm.dequantize(model)(output.sequences, attention_mask=mask).logits[:, 19:-1]
    assert relative_error(torch.stack(output.logits, dim=1), expected) < 0.05
    assert len(calls) == (0 if padded else 8)


def test_a_float_model_keeps_transformers_cache(tmp_path):
    float_model().save_pretrained(tmp_path)
    model = lowbit_llm.AutoModelForCausalLM.from_pretrained(tmp_path)
    output = model.generate(IDS, max_new_tokens=2, return_dict_in_generate=True)
    assert type(output.past_key_values.layers[0]).__name__ == "DynamicLayer"
