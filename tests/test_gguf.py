"""GGUF files, written with the gguf package. Its name table and decoder are the oracle."""

import contextlib
import json
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import (
    TEMPLATE,
    byte_tokenizer,
    float_model,
    last_call_was_fused,
    random_ids,
    relative_error,
)

import lowbit_llm
from lowbit_llm import AutoModelForCausalLM, cli, explain
from lowbit_llm.checkpoints.gguf.blocks import matrix_of
from lowbit_llm.checkpoints.gguf.config import read_config
from lowbit_llm.checkpoints.gguf.container import GGUFFile
from lowbit_llm.checkpoints.gguf.tokenizer import read_tokenizer
from lowbit_llm.devices.operations import decode
from lowbit_llm.formats.rounded import repack

Type = gguf.GGMLQuantizationType
EXACT = [
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q8_0",
    "Q2_K",
    "Q3_K",
    "IQ1_S",
    "IQ1_M",
    "IQ2_XXS",
    "IQ2_XS",
    "IQ2_S",
    "IQ3_XXS",
    "IQ3_S",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
]
IDS = random_ids(1, 40)


def random_blocks(kind, rows, columns):
    """No byte has bit 6, so that any float16 among them is finite. Codes get it back."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(
        256, size=(rows, columns // weights, size), dtype=np.uint8
    )
    scales = slice(-4, None) if kind.name in ("Q2_K", "Q3_K", "Q6_K", "IQ1_M") else slice(0, 4)
    blocks[..., scales] &= 0xBF if kind != Type.MXFP4 else 0x87
    blocks[0, 0] = 0  # as where a model's weights are all zero
    return blocks.reshape(rows, -1)


@pytest.mark.parametrize("name", EXACT)
def test_blocks_keep_their_values(name):
    columns = 768 if gguf.GGML_QUANT_SIZES[Type[name]][0] == 256 else 96
    data = random_blocks(Type[name], 21, columns)
    packed = repack([matrix_of(torch.from_numpy(data), Type[name], name).matrix])
    assert torch.equal(decode(packed), torch.from_numpy(gguf.quants.dequantize(data, Type[name])))


def tokenizer_fields():
    vocabulary = byte_tokenizer().get_vocab()
    tokens = sorted(vocabulary, key=vocabulary.get) + ["ab", *(f"[PAD{i}]" for i in range(4))]
    fields = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": tokens,
        "merges": ["a b"],
        "eos_token_id": 258,
    }
    fields["token_type"] = [1] * 256 + [3] * 3 + [1] + [5] * 4
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()} | {
        "tokenizer.chat_template": TEMPLATE
    }


def write_gguf(path, architecture="qwen2", kind=Type.Q4_0, edit=None, **writer_options):
    """Returns the stock model that holds the file's values."""
    model = float_model(
        architecture,
        hidden_size=256,
        head_dim=64,
        intermediate_size=256,
        use_sliding_window=False,
        layer_types=...,
        sliding_window=...,
        mlp_bias=False,
    )
    fields = {
        "block_count": 2,
        "context_length": 16384,
        "embedding_length": 256,
        "feed_forward_length": 256,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": model.config.rms_norm_eps,
    }
    fields = {f"{architecture}.{key}": value for key, value in fields.items()} | tokenizer_fields()
    if architecture == "glm4":  # as its vision models are written
        fields |= {"glm4.rope.dimension_count": 32, "glm4.rope.dimension_sections": [4, 6, 6, 0]}
    names, tensors = gguf.get_tensor_name_map(getattr(gguf.MODEL_ARCH, architecture.upper()), 2), {}
    for name, values in model.state_dict().items():
        own_kind = kind if values.dim() == 2 else Type.F32
        data = gguf.quants.quantize(values.numpy(), own_kind).copy()
        values.copy_(torch.from_numpy(gguf.quants.dequantize(data, own_kind)))
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            data = data.reshape(-1, 2, 32, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        if architecture == "glm4" and ("q_proj" in name or "k_proj" in name):
            heads = data.reshape(-1, 64, *data.shape[1:])
            moved = heads[:, 0:32:2], heads[:, 1:32:2], heads[:, 32:]
            data = np.concatenate(moved, 1).reshape(data.shape)
        tensors[names.get_name(name, (".weight", ".bias"))] = data, own_kind
    if edit:
        edit(fields, tensors)
    writer = gguf.GGUFWriter(
        path, fields.pop("general.architecture", architecture), **writer_options
    )
    for key, value in fields.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, own_kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=own_kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model


def assert_same_weights(model, stock):
    for name, values in lowbit_llm.dequantize(model).state_dict().items():
        assert torch.equal(values, stock.state_dict()[name]), name


@pytest.mark.parametrize(
    "architecture, kind", [("qwen2", Type.Q4_0), ("llama", Type.Q5_1), ("llama", Type.MXFP4)]
)
def test_a_file_runs_fused_chats_and_is_saved(tmp_path, architecture, kind):
    stock = write_gguf(tmp_path / "模型.gguf", architecture, kind)
    model, tokenizer = AutoModelForCausalLM.from_gguf(tmp_path / "模型.gguf")
    assert_same_weights(model, stock)
    assert {weight.format for weight in explain(model).weights} == {kind.name.lower()}
    assert relative_error(model(IDS).logits, stock(IDS).logits) < 0.05 and all(
        last_call_was_fused(model)
    )
    assert tokenizer.encode("ab</s>") == [259, 258] and model.generation_config.eos_token_id == [
        258
    ]
    reply = model.chat(tokenizer, "你好", max_new_tokens=5)

    model.save_low_bit(tmp_path / "saved")
    loaded = AutoModelForCausalLM.load_low_bit(tmp_path / "saved")
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    assert (
        loaded.chat(
            lowbit_llm.AutoTokenizer.from_pretrained(tmp_path / "saved"), "你好", max_new_tokens=5
        )
        == reply
    )
    for other in (
        AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="模型.gguf"),
        AutoModelForCausalLM.from_pretrained(str(tmp_path / "模型.gguf"), load_in_4bit=True),
    ):
        assert torch.equal(other(IDS).logits, model(IDS).logits)
    assert cli.main(["verify", str(tmp_path / "模型.gguf"), "--long-tokens", "128"]) == 0


def test_a_float_file_stays_in_float_or_is_converted(tmp_path):
    stock = write_gguf(tmp_path / "a.gguf", kind=Type.F16)
    assert torch.equal(
        AutoModelForCausalLM.from_gguf(tmp_path / "a.gguf")[0].lm_head.weight, stock.lm_head.weight
    )
    model, _ = AutoModelForCausalLM.from_gguf(tmp_path / "a.gguf", load_in_4bit=True)
    assert {weight.format for weight in explain(model).weights} == {"int4", "int6"}


def test_a_rare_type_is_converted_with_a_notice(tmp_path):
    data = gguf.quants.quantize(torch.randn(256, 256).numpy(), Type.TQ2_0)
    write_gguf(
        tmp_path / "a.gguf",
        edit=lambda _, tensors: tensors.update({"blk.0.ffn_up.weight": (data, Type.TQ2_0)}),
    )
    with pytest.warns(UserWarning, match="GGUF type TQ2_0 are converted to int6"):
        model, _ = AutoModelForCausalLM.from_gguf(tmp_path / "a.gguf")
    expected = torch.from_numpy(gguf.quants.dequantize(data, Type.TQ2_0))
    assert relative_error(model.model.layers[0].mlp.up_proj.weight, expected) < 0.03


def test_rotary_factors_divide_the_frequencies(tmp_path):
    factors = np.linspace(1, 8, 32, dtype=np.float32)
    stock = write_gguf(
        tmp_path / "a.gguf",
        "llama",
        edit=lambda _, tensors: tensors.update({"rope_freqs.weight": (factors, Type.F32)}),
    )
    stock.model.rotary_emb.inv_freq /= torch.from_numpy(factors)
    assert (
        relative_error(
            AutoModelForCausalLM.from_gguf(tmp_path / "a.gguf")[0](IDS).logits, stock(IDS).logits
        )
        < 0.05
    )


def test_glm4s_vision_models_get_their_rotary_order_back(tmp_path):
    stock = write_gguf(tmp_path / "a.gguf", "glm4")
    assert_same_weights(AutoModelForCausalLM.from_gguf(tmp_path / "a.gguf")[0], stock)


def config_of(architecture, settings, tables=()):
    """Of a file with these keys, in which "." stands for the architecture's name."""
    fields = {
        "general.architecture": architecture,
        ".block_count": 2,
        ".context_length": 256,
        ".embedding_length": 128,
        ".feed_forward_length": 128,
        ".attention.head_count": 2,
        ".attention.layer_norm_rms_epsilon": 1e-6,
    } | settings
    fields = {architecture * key.startswith(".") + key: value for key, value in fields.items()}
    names = ("token_embd.weight", "output_norm.weight", *tables)
    tensors = dict.fromkeys(names, SimpleNamespace(data=np.full(32, 2.0)))
    return read_config(GGUFFile("a.gguf", fields, tensors), {})


YARN = {".rope.scaling.type": "yarn", ".rope.scaling.factor": 4.0}
TWO_TABLES = ("rope_factors_short.weight", "rope_factors_long.weight")


@pytest.mark.parametrize(
    "settings, tables, expected",
    [
        ({".rope.scale_linear": 4.0}, (), {"rope_type": "linear", "factor": 4.0}),
        ({".rope.scaling.factor": 4.0}, (), {"rope_type": "linear", "factor": 4.0}),
        ({".rope.scaling.type": "none", ".rope.scaling.factor": 4.0}, (), {"rope_type": "default"}),
        ({".rope.freq_base": 3.5e9}, (), {"rope_theta": 3.5e9}),
        (YARN | {".rope.scaling.yarn_attn_factor": 0.8}, (), {"attention_factor": None}),
        (YARN | {".rope.scaling.attn_factor": 2.0}, (), {"attention_factor": 2 + 0.2 * np.log(4)}),
        ({".rope.scale_linear": 4.0}, ("rope_freqs.weight",), {"long_factor": [8.0] * 32}),
        ({".rope.scaling.attn_factor": 1.5}, TWO_TABLES, {"attention_factor": 1.5}),
    ],
)
def test_rotary_settings_mean_what_they_do_to_llama_cpp(settings, tables, expected):
    rope = config_of("llama", settings, tables).rope_parameters
    assert {name: rope.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    "settings, slides",
    [
        ({}, [False, False]),
        ({".attention.sliding_window": 8}, [True, True]),
        ({".attention.sliding_window": 8, ".attention.sliding_window_pattern": 2}, [True, False]),
        (
            {".attention.sliding_window": 8, ".attention.sliding_window_pattern": [False, True]},
            [False, True],
        ),
    ],
)
def test_which_layers_have_a_window(settings, slides):
    kinds = config_of("gemma3", settings).layer_types
    assert [kind == "sliding_attention" for kind in kinds] == slides


@pytest.mark.parametrize(
    "key, plain, other",
    [
        (".attention.causal", True, False),
        (".attention.scale", 0.125, 0.5),
        (".attention.sliding_window", 256, 16),
        (".attention.value_length", 64, 32),
        (".attention.head_count_kv", [2, 2], [2, 1]),
        (".rope.dimension_count", 64, 32),
        (".rope.scaling.type", "none", "spiral"),
        (".logit_scale", 1.0, 8.0),
        (".invented_next_year", 0, 3),
        ("another_program.key", "a note", [1, -1]),
    ],
)
def test_a_setting_is_harmless_or_refused_by_name(key, plain, other):
    notes = {"general.sampling.temp": 0.6, "quantize.imatrix.chunks_count": 9, ".vocab_size": 32}
    assert config_of("qwen3", notes | {key: plain}).to_dict() == config_of("qwen3", {}).to_dict()
    with pytest.raises(ValueError, match=f"a.gguf: .*{key}.*does not support"):
        config_of("qwen3", {key: other})


def test_what_is_newer_than_we_know_is_not_called_damaged(healthy, tmp_path):
    data, name = healthy[0], b"output_norm.weight"
    for at, message in (
        (4, "GGUF version 77"),
        (data.index(name) + len(name) + 12, "output_norm.weight has GGUF type 77"),
    ):
        (tmp_path / f"{at}.gguf").write_bytes(data[:at] + bytes([77]) + data[at + 1 :])
        with pytest.raises(ValueError, match=f"{message}. lowbit_llm does not support"):
            AutoModelForCausalLM.from_gguf(tmp_path / f"{at}.gguf")


def test_splits(tmp_path):
    stock = write_gguf(tmp_path / "a.gguf", split_max_tensors=10)
    files = sorted(tmp_path.iterdir())
    assert len(files) == 3
    assert_same_weights(AutoModelForCausalLM.from_gguf(files[1])[0], stock)
    files[0].rename(tmp_path / "renamed.gguf")
    with pytest.raises(FileNotFoundError, match="a-00001-of-00003.gguf is missing"):
        AutoModelForCausalLM.from_gguf(files[1])
    with pytest.raises(ValueError, match="one of 3 splits"):
        AutoModelForCausalLM.from_gguf(tmp_path / "renamed.gguf")


def poison(fields, tensors):
    tensors["blk.1.ffn_up.weight"][0][5, 18:20] = 0xFF


@pytest.mark.parametrize(
    "edit, message",
    [
        (
            lambda fields, _: fields.update({"general.architecture": "rwkv9"}),
            "architecture 'rwkv9'",
        ),
        (lambda fields, _: fields.update({"qwen2.block_count": 2**30}), "its 1073741824 layers"),
        (lambda fields, _: fields.update({"qwen2.block_count": 1}), "blk.1.* lies past"),
        (lambda fields, _: fields.update({"qwen2.feed_forward_length": 2**30}), "mlp.* has shape"),
        (lambda fields, _: fields.update({"qwen2.attention.head_count": 0}), "damaged"),
        (lambda fields, _: fields.pop("qwen2.embedding_length"), "no qwen2.embedding_length"),
        (lambda fields, _: fields.update({"tokenizer.ggml.pre": "new"}), "'new'.*tokenizer="),
        (
            lambda fields, _: fields.update({"tokenizer.ggml.merges": ["a 你好"]}),
            "merges do not fit",
        ),
        (
            lambda _, tensors: tensors.pop("blk.1.attn_norm.weight"),
            "layers.1.input_layernorm.*missing",
        ),
        (
            lambda _, tensors: tensors.update({"blk.0.odd.weight": tensors["output_norm.weight"]}),
            "odd.weight has no known place",
        ),
        (
            lambda _, t: t.update({"blk.0.attn_q_norm.weight": t["output_norm.weight"]}),
            "layers.0.self_attn.q_norm.weight .* no place",
        ),
        (
            lambda _, t: t.update({"blk.0.post_attention_norm.weight": t["output_norm.weight"]}),
            "both blk.0.ffn_norm.weight and blk.0.post_attention_norm.weight",
        ),
        (
            lambda _, t: t.update({"rope_shifts.weight": t["output_norm.weight"]}),
            "rope_shifts.weight has no known place",
        ),
        (
            lambda fields, _: fields.update({"tokenizer.ggml.normalizer.lowercase": True}),
            "normalizer.lowercase=True.*tokenizer=",
        ),
        (lambda fields, _: fields.update({"general.type": "adapter"}), "no language model"),
        (poison, "layers.1.mlp.up_proj.weight holds NaN"),
    ],
)
def test_a_lying_file_is_named(tmp_path, edit, message):
    write_gguf(tmp_path / "a.gguf", edit=edit)
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_gguf(tmp_path / "a.gguf")


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    """The bytes of a file, and the places in its header that hold more than a token."""
    path = tmp_path_factory.mktemp("gguf") / "a.gguf"
    write_gguf(path)
    data, end = path.read_bytes(), gguf.GGUFReader(path).data_offset
    return data, [
        *range(data.index(b"tokenizer.ggml.tokens") + 60),
        *range(data.index(b"tokenizer.chat_template"), end),
    ]


@settings(max_examples=300)
@given(
    place=st.integers(0, 10**6),
    value=st.sampled_from([0, 1, 2, 9, 13, 127, 255]),
    width=st.sampled_from([1, 1, 4, 8]),
    cut=st.integers(0, 9),
)
@pytest.mark.slow(30)
def test_fuzzed_files_load_or_are_refused(healthy, tmp_path, place, value, width, cut):
    data, at = bytearray(healthy[0]), healthy[1][place % len(healthy[1])]
    data[at : at + width] = bytes([value]) * width
    (tmp_path / "a.gguf").unlink(missing_ok=True)
    (tmp_path / "a.gguf").write_bytes(data[:place] if cut == 9 else data)
    with contextlib.suppress(ValueError):
        model, _ = AutoModelForCausalLM.from_gguf(tmp_path / "a.gguf")
        assert model(IDS[:, :3]).logits.shape == (1, 3, 264) and (
            cut != 9 or place >= len(data) - 32
        )


TEXTS = [
    "Hello, world! It's 12345.678",
    "  two  spaces\tand\r\nlines\n\n",
    "你好，世界👋 龘 こんにちは",
    "def f(x):\n    return x**2",
]


@pytest.mark.parametrize(
    "settings, expected",
    [
        ({"general.name": "Phi 3.5 Mini"}, "<s> ▁ ▁a <|end|> ▁a"),
        ({"general.name": "Another"}, "<s> ▁ ▁a <|end|> ▁ <0x0A> a"),
        ({"tokenizer.ggml.add_eos_token": True}, "<s> ▁ ▁a <|end|> ▁ <0x0A> a <|end|>"),
        ({"tokenizer.ggml.metaspace.prepend_scheme": "first"}, "<s> ▁a <|end|> <0x0A> a"),
    ],
)
def test_settings_of_a_tokenizer(settings, expected):
    fields = {
        "model": "llama",
        "tokens": ["<s>", "<|end|>", "<0x0A>", "▁", "a", "▁a"],
        "token_type": [3, 3, 6, 1, 1, 1],
        "scores": [0.0] * 6,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()} | settings
    assert read_tokenizer(GGUFFile("", metadata, {}))(" a<|end|>\na").tokens() == expected.split()


def test_a_files_stops_and_banned_tokens_reach_the_generation_config(tmp_path):
    added = {"tokenizer.ggml.eos_token_ids": [258, 7], "tokenizer.ggml.suppress_tokens": [3]}
    write_gguf(tmp_path / "a.gguf", edit=lambda fields, _: fields.update(added))
    config = AutoModelForCausalLM.from_gguf(tmp_path / "a.gguf")[0].generation_config
    assert (config.eos_token_id, config.suppress_tokens) == ([258, 7], [3])


def test_a_byte_level_tokenizer_gives_the_sources_ids(smol_tokenizer):
    source = json.loads(smol_tokenizer.backend_tokenizer.to_str())["model"]
    tokens = sorted(source["vocab"], key=source["vocab"].get)
    kinds = [
        3 if index in smol_tokenizer.added_tokens_decoder else 1 for index in range(len(tokens))
    ]
    fields = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": tokens,
        "token_type": kinds,
        "merges": list(map(" ".join, source["merges"])),
    }
    ours = read_tokenizer(
        GGUFFile("", {f"tokenizer.ggml.{key}": value for key, value in fields.items()}, {})
    )
    for text in [*TEXTS, "<|im_start|>user\nhi<|im_end|>"]:
        assert (
            ours.encode(text) == smol_tokenizer.encode(text)
            and ours.decode(ours.encode(text)) == text
        )


def test_a_sentencepiece_tokenizer_gives_the_sources_ids(shared_data):
    import sentencepiece

    source = sentencepiece.SentencePieceProcessor(str(shared_data / "chatglm/tokenizer.model"))
    numbers = range(len(source))
    kinds = [
        2 if source.is_unknown(i) else 3 if source.is_control(i) else 6 if source.is_byte(i) else 1
        for i in numbers
    ]
    fields = {
        "model": "llama",
        "tokens": source.id_to_piece(list(numbers)),
        "token_type": kinds,
        "bos_token_id": 1,
    }
    fields["scores"] = list(map(source.get_score, numbers))
    ours = read_tokenizer(
        GGUFFile("", {f"tokenizer.ggml.{key}": value for key, value in fields.items()}, {})
    )
    for text in TEXTS:
        assert (
            ours.encode(text) == [1, *source.encode(text)]
            and ours.decode(ours.encode(text)[1:]) == text
        )
