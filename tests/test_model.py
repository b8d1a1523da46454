"""A converted model is an ordinary one."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from tiny import float_model, low_bit_model, random_ids, relative_error
from torch import nn

import lowbit_llm

IDS = random_ids(2, 12)


def formats_of(model):
    return {weight.name: weight.format for weight in lowbit_llm.explain(model).weights}


@pytest.mark.filterwarnings("ignore:A low-bit model computes in float32")
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.to("cpu"),
        lambda model: model.to(torch.float16),
        lambda model: model.half(),
        lambda model: model.bfloat16(),
        lambda model: model.float(),
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
    ],
)
def test_casts_and_copies_change_no_bit(change):
    model = low_bit_model("gemma3_text")
    expected = model(IDS).logits
    changed = change(model)
    del model
    assert isinstance(changed, transformers.Gemma3ForCausalLM) and changed.dtype == torch.float32
    assert torch.equal(changed(IDS).logits, expected)
    assert changed.lm_head.weight is changed.model.embed_tokens.weight


def test_a_cast_says_that_it_is_not_applied():
    with pytest.warns(UserWarning, match="not cast to torch.float16"):
        low_bit_model().half()


@pytest.mark.parametrize("saved", [False, True])
def test_del_frees_the_weights_without_the_cycle_collector(tmp_path, tokenizer, saved):
    (low_bit_model() if saved else float_model()).save_pretrained(tmp_path)
    gc.collect()
    gc.disable()
    try:
        model = lowbit_llm.AutoModelForCausalLM.from_pretrained(
            tmp_path, load_in_4bit=True, tokenizer=tokenizer
        )
        model.generate(IDS, max_new_tokens=3)
        model.chat(tokenizer, "Hi", max_new_tokens=3)
        references = [weakref.ref(each) for each in (model, *model.parameters())]
        del model
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


def test_dequantize_gives_a_stock_model_and_leaves_ours_alone():
    model = low_bit_model("qwen3")
    expected, stock = model(IDS).logits, lowbit_llm.dequantize(model)
    assert type(stock) is transformers.Qwen3ForCausalLM and not hasattr(
        stock.config, "quantization_config"
    )
    assert {type(module) for module in stock.modules()} == {
        type(m) for m in float_model("qwen3").modules()
    }
    assert stock.lm_head.weight is stock.model.embed_tokens.weight
    assert relative_error(expected, stock(IDS).logits) < 0.05
    assert torch.equal(model(IDS).logits, expected)


def test_explain_counts_a_tied_pair_once():
    model = low_bit_model(tie_word_embeddings=True)
    report = lowbit_llm.explain(model)
    head = report.weights[-1]
    assert (head.name, head.format, head.tied_to) == ("lm_head", "int6", "model.embed_tokens")
    assert formats_of(model)["model.layers.0.mlp.up_proj"] == "int4"
    assert (
        report.nbytes == sum(tensor.nbytes for tensor in model.state_dict().values()) - head.nbytes
    )
    assert "model.layers.1: fused" in str(report)


def test_model_code_may_read_a_weight_but_not_write_it():
    linear = low_bit_model().lm_head
    weight, inputs = linear.weight, torch.randn(3, 136)
    assert (weight.dtype, weight.shape) == (torch.float32, (264, 136))
    assert torch.equal(nn.functional.linear(inputs, weight), linear(inputs))
    assert relative_error(inputs @ weight.T, linear(inputs)) < 0.02
    for write in (weight.zero_, weight.data.zero_, lambda: weight.__setitem__(0, 1.0)):
        with pytest.raises(RuntimeError, match="cannot be changed in place"):
            write()


def test_any_module_converts():
    model = nn.Sequential(nn.Embedding(50, 33), nn.Linear(33, 100), nn.ReLU(), nn.Linear(100, 1))
    assert lowbit_llm.optimize_model(model, "sym_int8") is model
    assert set(formats_of(model).values()) == {"sym_int8"}
    assert relative_error(model(IDS % 50), lowbit_llm.dequantize(model)(IDS % 50)) < 0.02


def test_conversion_leaves_the_callers_tensors_alone(tmp_path):
    float_model().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    held = model.lm_head.weight.detach().add_(1)
    expected = held.clone()
    with pytest.warns(UserWarning, match="Pass tokenizer="):
        lowbit_llm.optimize_model(model)
    assert torch.equal(held, expected)


def test_a_nan_weight_is_named_and_the_model_is_left_whole():
    model = float_model()
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] = float("nan")
    with pytest.raises(ValueError, match=r"model.layers.1.mlp.up_proj.weight holds NaN"):
        lowbit_llm.optimize_model(model, "nf4")
    assert set(formats_of(model).values()) == {"float32"}


@pytest.mark.parametrize(
    "options, message",
    [
        (
            {"load_in_low_bit": "int1"},
            "int4, int3, int2, int5, int6, int8, sym_int4, asym_int4, nf4, sym_int8",
        ),
        ({"load_in_4bit": True, "optimize_model": "yes"}, "True, False or"),
        ({"load_in_4bit": True, "kv_cache": "int3"}, "kv_cache must be"),
        ({"load_in_4bit": True, "kv_cache": "int8", "optimize_model": False}, "kv_cache needs"),
        ({"load_in_4bit": True, "modules_to_not_convert": ["lm_haed"]}, "lm_haed"),
        ({"load_in_4bit": True, "device_map": {"lm_head": "cpu"}}, "does not give any device"),
        ({"modules_to_not_convert": ["lm_head"]}, "Add load_in_4bit=True"),
        ({"optimize_model": "require"}, "not low-bit"),
    ],
)
def test_bad_arguments(tmp_path, options, message):
    float_model().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        lowbit_llm.AutoModelForCausalLM.from_pretrained(tmp_path, **options)


@pytest.mark.parametrize(
    "name", [name for name in lowbit_llm.__all__ if name.startswith("AutoModel")]
)
def test_every_auto_class_converts_and_reloads(tmp_path, tokenizer, name):
    sizes = {"vocab_size": 264, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config, inputs = transformers.BertConfig(**sizes, intermediate_size=80), {"input_ids": IDS}
    if name.endswith("MultipleChoice"):
        # One logit per choice: they must be many, and differ, for their error to mean anything.
        config.initializer_range, inputs = 0.15, {"input_ids": random_ids(2, 16, 9)}
    elif name.endswith("Seq2SeqLM"):
        config = transformers.T5Config(
            vocab_size=264, d_model=64, d_ff=80, num_layers=1, num_heads=2
        )
        inputs["decoder_input_ids"] = IDS
    elif name.endswith("SpeechSeq2Seq"):
        heads = {
            "encoder_attention_heads": 2,
            "decoder_attention_heads": 2,
            "max_source_positions": 10,
        }
        config = transformers.WhisperConfig(d_model=64, encoder_layers=1, decoder_layers=1, **heads)
        inputs = {"input_features": torch.randn(2, 80, 20), "decoder_input_ids": IDS}
    elif name.endswith("ImageTextToText"):
        vision = transformers.CLIPVisionConfig(
            **sizes, intermediate_size=80, image_size=8, patch_size=4
        )
        config = transformers.LlavaConfig(
            vision_config=vision, text_config=float_model().config, image_token_index=260
        )
        ids = torch.cat((torch.full((2, 4), 260), IDS), dim=1)
        inputs = {"input_ids": ids, "pixel_values": torch.randn(2, 3, 8, 8)}
    getattr(transformers, name).from_config(config).save_pretrained(tmp_path / "float")

    auto_class = getattr(lowbit_llm, name)
    model = auto_class.from_pretrained(tmp_path / "float", load_in_4bit=True, tokenizer=tokenizer)
    assert "int4" in formats_of(model).values()
    output = model(**inputs)[0]
    assert relative_error(output, lowbit_llm.dequantize(model)(**inputs)[0]) < 0.05
    model.save_low_bit(tmp_path / "packed")
    assert torch.equal(auto_class.load_low_bit(tmp_path / "packed")(**inputs)[0], output)
