"""Numbers that the cache cannot hold give a warning, and NaN logits an error."""

import copy
import warnings

import pytest
import torch
from tiny import byte_tokenizer, float_model, low_bit_model, random_ids, relative_error

import lowbit_llm

IDS = random_ids(1, 24)


def converted(model, **options):
    return lowbit_llm.optimize_model(model, "int8", tokenizer=byte_tokenizer(), **options)


def run(model):
    """Through `generate`, which gives every architecture our cache."""
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(IDS, **options).logits[0]


@pytest.mark.parametrize("model_type", ["mistral", "apertus"])
@pytest.mark.parametrize("factor", [1e6, 1e-7])
@torch.no_grad()
def test_values_outside_float16_warn_and_the_named_remedy_works(model_type, factor):
    def scaled(**options):
        model = float_model(model_type, sliding_window=None)
        model.model.layers[0].self_attn.v_proj.weight *= factor
        model.model.layers[0].self_attn.o_proj.weight /= factor
        return converted(model, **options)

    with pytest.warns(UserWarning, match='float16 KV cache.*kv_cache="int8"'):
        run(scaled())
    model = scaled(kv_cache="int8")
    assert relative_error(run(model), run(lowbit_llm.dequantize(model))) < 0.05


@pytest.mark.parametrize(
    "model_type, parameter", [("qwen2", "k_proj.bias"), ("qwen3", "k_norm.weight")]
)
@torch.no_grad()
def test_outliers_in_int8_keys_warn(model_type, parameter):
    model = float_model(model_type)
    model.model.layers[1].self_attn.get_parameter(parameter)[31] = 60
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # the rotation spreads it
        run(converted(copy.deepcopy(model), kv_cache="int8"))
    model.model.layers[1].self_attn.get_parameter(parameter)[31] = 3000
    with pytest.warns(UserWarning, match='outliers.*kv_cache="int8"'):
        run(converted(model, kv_cache="int8"))


@pytest.mark.parametrize("kv_cache", ["float16", "int8"])
@pytest.mark.slow(15)
def test_a_real_model_gives_no_warning(smol_folder, smol_tokenizer, kv_cache):
    model = lowbit_llm.AutoModelForCausalLM.load_low_bit(smol_folder, kv_cache=kv_cache)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.chat(smol_tokenizer, "Translate: def f(x):\n\n  return 你好! " * 9, max_new_tokens=4)


@pytest.mark.parametrize("model_type", ["llama", "apertus"])
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_p": 0.9}, {"num_beams": 2}])
def test_nan_logits_are_an_error(tokenizer, model_type, options):
    model = low_bit_model(model_type)
    model.model.norm.weight[3] = torch.nan
    with pytest.raises(FloatingPointError, match="logits are NaN"):
        model.generate(IDS, max_new_tokens=2, **options)
    with pytest.raises(FloatingPointError, match="logits are NaN"):
        model.chat(tokenizer, "Hi", max_new_tokens=2, **options)
    assert model.generate(IDS, max_new_tokens=2, remove_invalid_values=True).shape == (1, 26)
