"""GGUF files, written with the gguf package. Its name table and decoder are the oracle."""

import contextlib
import json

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
    scales = {"Q6_K": slice(208, 210)}.get(kind.name, slice(0, 4))
    blocks[..., scales] &= 0xBF if kind != Type.MXFP4 else 0x87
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
    names, tensors = gguf.get_tensor_name_map(getattr(gguf.MODEL_ARCH, architecture.upper()), 2), {}
    for name, values in model.state_dict().items():
        own_kind = kind if values.dim() == 2 else Type.F32
        data = gguf.quants.quantize(values.numpy(), own_kind).copy()
        values.copy_(torch.from_numpy(gguf.quants.dequantize(data, own_kind)))
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            data = data.reshape(-1, 2, 32, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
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
