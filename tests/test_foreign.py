"""Checkpoints of other quantizers. Each writer here follows its layout, and says what it means."""

import contextlib
import json
import runpy
import shutil

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tiny import MIXTURES, float_model, last_call_was_fused, random_ids, relative_error

import lowbit_llm
from lowbit_llm import AutoModelForCausalLM, explain
from lowbit_llm.checkpoints.quantized.layers import read_quantized
from lowbit_llm.checkpoints.quantized.settings import check_settings
from lowbit_llm.formats import FORMATS

IDS = random_ids(1, 30)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def words(codes, bits):
    """Along the last dimension, lowest bits first."""
    stream = (codes[..., None] >> torch.arange(bits) & 1).flatten(-2).unflatten(-1, (-1, 32))
    return (stream << torch.arange(32)).sum(-1).int().contiguous()


def nibbles(codes):
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)


def integers(rows, columns, bits, size, symmetric=False, shuffled=False, dtype=torch.float16):
    groups = torch.arange(columns) // size
    groups = groups[torch.randperm(columns)] if shuffled else groups
    codes, middle = torch.randint(2**bits, (rows, columns)), 2 ** (bits - 1)
    zeros = torch.randint(middle - 1, middle + 2, (rows, columns // size))
    zeros = torch.full_like(zeros, middle) if symmetric else zeros
    scales = ((torch.rand(zeros.shape) + 1) / middle / 12).to(dtype)
    return codes, scales, zeros, groups, (codes - zeros[:, groups]) * scales.float()[:, groups]


def gptq(bits=4, size=128, version=1, **options):
    def write(rows, columns):
        codes, scales, zeros, groups, values = integers(
            rows, columns, bits, size if size > 0 else columns, **options
        )
        tensors = {
            "qweight": words(codes, bits).T,
            "qzeros": words(zeros.T - int(version == 1), bits),
            "scales": scales.T,
        }
        return tensors | {"g_idx": groups.int()}, values

    return write, {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": size,
        "checkpoint_format": "gptq" if version == 1 else "gptq_v2",
    }


def awq(rows, columns):
    codes, scales, zeros, _, values = integers(rows, columns, 4, 64)
    order = torch.arange(rows).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    return {
        "qweight": words(codes[order].T, 4),
        "qzeros": words(zeros[order].T, 4),
        "scales": scales.T,
    }, values


def compressed(bits, size, **options):
    def write(rows, columns):
        codes, scales, zeros, groups, values = integers(rows, columns, bits, size, **options)
        tensors = {
            "weight_packed": words(codes, bits),
            "weight_scale": scales,
            "weight_shape": torch.tensor([rows, columns]),
        }
        tensors |= {} if options.get("symmetric") else {"weight_zero_point": words(zeros.T, bits).T}
        return tensors | ({"weight_g_idx": groups.int()} if options.get("shuffled") else {}), values

    return write, {"quant_method": "compressed-tensors"}


def nvfp4(rows, columns):
    codes, scales = (
        torch.randint(16, (rows, columns)),
        (torch.rand(rows, columns // 16) * 400).to(torch.float8_e4m3fn),
    )
    whole = torch.rand(()) / 2e4 + 1e-4
    values = E2M1[codes] * scales.float().repeat_interleave(16, 1) * whole
    return {
        "weight": nibbles(codes),
        "weight_scale": scales,
        "weight_scale_2": whole,
        "input_scale": whole.clone(),
    }, values


def mxfp4(rows, columns):
    codes, exponents = (
        torch.randint(16, (rows, columns)),
        torch.randint(119, 123, (rows, columns // 32)),
    )
    exponents[0, 0] = 0
    values = E2M1[codes] * (2.0 ** (exponents - 127).double()).float().repeat_interleave(32, 1)
    return {"weight_packed": nibbles(codes), "weight_scale": exponents.to(torch.uint8)}, values


def fp8(rows, columns):
    weight, scales = (
        (torch.randn(rows, columns) * 90).clamp(-448, 448).to(torch.float8_e4m3fn),
        torch.rand(-(-rows // 128), columns // 128) / 1e3,
    )
    values = weight.float() * scales.repeat_interleave(128, 0)[:rows].repeat_interleave(128, 1)
    return {"weight": weight, "weight_scale_inv": scales}, values


def nf4(rows, columns):
    codes, table = (
        torch.randint(16, (rows * columns,)),
        torch.tensor(FORMATS["nf4"].levels) / 127 * 0.999,
    )
    inner, outer, inner_table = (
        torch.randint(256, (len(codes) // 64,)),
        torch.rand(-(-len(codes) // 64 // 256)) / 20,
        torch.linspace(-1, 1, 256),
    )
    state = {
        "quant_type": "nf4",
        "blocksize": 64,
        "shape": [rows, columns],
        "nested_blocksize": 256,
        "nested_offset": 0.1,
    }
    scales = inner_table[inner] * outer.repeat_interleave(256)[: len(inner)] + 0.1
    tensors = {
        "absmax": inner.to(torch.uint8),
        "quant_map": table,
        "nested_absmax": outer,
        "nested_quant_map": inner_table,
    }
    tensors["quant_state.bitsandbytes__nf4"] = torch.tensor(
        list(json.dumps(state).encode()), dtype=torch.uint8
    )
    tensors = {f"weight.{name}": tensor for name, tensor in tensors.items()} | {
        "weight": nibbles(codes.view(-1, 2).flip(1))
    }
    return tensors, (table[codes] * scales.repeat_interleave(64)).view(rows, columns)


# A writer, its config, our format, and the notice if values change.
LAYOUTS = {
    "gptq": (*gptq(), "zero_int4", None),
    "gptq symmetric": (*gptq(symmetric=True, size=-1), "sym_int4", None),
    "gptq v2 in activation order": (*gptq(version=2, size=32, shuffled=True), "zero_int4_32", None),
    "gptq 3 bits": (*gptq(3), "zero_int4", None),
    "gptq 8 bits": (*gptq(8), "zero_int8", None),
    "gptq small groups": (*gptq(size=16), "sym_int8", "groups of under 32"),
    "awq": (awq, {"quant_method": "awq", "version": "gemm", "group_size": 64}, "zero_int4", None),
    "compressed": (*compressed(4, 32, symmetric=True, dtype=torch.bfloat16), "q4_0", None),
    "compressed with zeros": (
        *compressed(4, 128, shuffled=True, dtype=torch.float32),
        "zero_int4.f32",
        None,
    ),
    "compressed 8 bits": (*compressed(8, 64, symmetric=True), "sym_int8", None),
    "nvfp4": (nvfp4, {"quant_method": "modelopt"}, "nvfp4", None),
    "mxfp4": (mxfp4, {"quant_method": "compressed-tensors"}, "mxfp4", None),
    "fp8": (
        fp8,
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        "sym_int8",
        "8-bit floats",
    ),
    "nf4": (nf4, {"quant_method": "bitsandbytes"}, "nf4.f32", "rounded to 127ths"),
}


def rewrite(folder, tensors, **fields):
    save_file(
        {name: tensor.contiguous() for name, tensor in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))


def write_checkpoint(folder, layout, family="llama", **sizes):
    """Returns the stock model that holds the checkpoint's values."""
    write, quantization, *_ = LAYOUTS[layout]
    float_model(family, **{"hidden_size": 256, "intermediate_size": 384} | sizes).save_pretrained(
        folder
    )
    floats, tensors = (
        {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()},
        {},
    )
    for name, tensor in floats.items():
        if ".layers." in name and tensor.dim() == 2 and ".gate." not in name:
            parts, floats[name] = write(*tensor.shape)
            tensors |= {name.replace("weight", part): each for part, each in parts.items()}
        else:
            tensors[name] = tensor
    rewrite(folder, floats)
    stock = AutoModelForCausalLM.from_pretrained(folder)
    rewrite(folder, tensors, quantization_config=quantization)
    return stock


def check_loaded(model, stock, folder, limit=0.0):
    for name, values in lowbit_llm.dequantize(model).state_dict().items():
        expected = stock.state_dict()[name]
        assert torch.equal(values, expected) or relative_error(values, expected) < limit, name
    logits, expected = model(IDS).logits, stock(IDS).logits
    assert ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.06
    model.save_low_bit(folder / "saved")
    assert torch.equal(AutoModelForCausalLM.load_low_bit(folder / "saved")(IDS).logits, logits)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_are_kept_or_the_rounding_is_stated(tmp_path, layout):
    stock, (*_, format, notice) = write_checkpoint(tmp_path, layout), LAYOUTS[layout]
    with pytest.warns(UserWarning, match=notice) if notice else contextlib.nullcontext():
        model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert {weight.format for weight in explain(model).weights} == {format, "float32"}
    # Products with float32 scales round in their last bit.
    check_loaded(model, stock, tmp_path, 0.008 if notice else 1e-6 if "f32" in format else 0)
    assert all(last_call_was_fused(model))


def test_load_in_4bit_converts_only_what_is_in_float(tmp_path, tokenizer):
    write_checkpoint(tmp_path, "awq")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True, tokenizer=tokenizer)
    assert {weight.format for weight in explain(model).weights} == {"zero_int4", "int6"}
    with pytest.raises(ValueError, match="rounded already"):
        AutoModelForCausalLM.from_pretrained(
            tmp_path, calibration=["text " * 99], tokenizer=tokenizer
        )


@pytest.mark.parametrize(
    "family, layout, format",
    [("mixtral", "gptq", "zero_int4"), ("qwen3_moe", "nvfp4", "nvfp4.f32")],
)
def test_quantized_experts(tmp_path, family, layout, format):
    stock = write_checkpoint(tmp_path, layout, family, **MIXTURES[family])
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert {weight.format for weight in explain(model).weights if len(weight.shape) == 3} == {
        format
    }
    check_loaded(model, stock, tmp_path, 1e-6)


def test_gpt_oss_in_mxfp4(tmp_path):
    stock = float_model("gpt_oss", **MIXTURES["gpt_oss"])
    stock.save_pretrained(tmp_path)
    tensors = stock.state_dict()
    for name, stack in [(name, tensor) for name, tensor in tensors.items() if tensor.dim() == 3]:
        count, columns, rows = tensors.pop(name).shape
        parts, values = mxfp4(count * rows, columns)
        stack.copy_(values.view(count, rows, columns).mT)
        tensors[f"{name}_blocks"] = parts["weight_packed"].view(count, rows, -1, 16)
        tensors[f"{name}_scales"] = parts["weight_scale"].view(count, rows, -1)
    rewrite(tmp_path, tensors, quantization_config={"quant_method": "mxfp4"})
    check_loaded(AutoModelForCausalLM.from_pretrained(tmp_path), stock, tmp_path)


SMALL = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
FP8 = LAYOUTS["fp8"][1]


def save_quantized(folder, stock, quantization, encode):
    """`encode` may give tensors in place of one of the model's, whose values it then sets."""
    tensors = {}
    for name, values in stock.state_dict().items():
        tensors |= encode(name, values) or {name: values.clone()}
    stock.config.architectures = [type(stock).__name__]
    stock.config.save_pretrained(folder)
    rewrite(folder, tensors, quantization_config=quantization)


def as_linear(write, name, values):
    parts, exact = write(*values.shape)
    values.copy_(exact)
    return {name.replace("weight", part): tensor for part, tensor in parts.items()}


def assert_packed_and_close(model, stock, part):
    assert {w.format for w in explain(model).weights if part in w.name}.isdisjoint({"float32"})
    ours = lowbit_llm.dequantize(model)(IDS).logits
    assert relative_error(ours, stock(input_ids=IDS).logits) < 0.02


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])  # the latter's are transposed
@pytest.mark.parametrize("suffix", ["_scale_inv", "_weight_scale"])
def test_fp8_experts_in_one_stack(tmp_path, family, suffix):
    def encode(name, stack):
        if stack.dim() != 3:
            return None
        parts, values = zip(*(fp8(*matrix.shape) for matrix in stack), strict=True)
        stack.copy_(torch.stack(values))
        codes, scales = (torch.stack([each[n] for each in parts]) for n in parts[0])
        return {name: codes, name + suffix: scales, f"{name}_input_scale": torch.ones(())}

    experts = {"num_experts": 2, "num_local_experts": 2, "num_experts_per_tok": 2}
    stock = float_model(family, **SMALL, **experts, moe_intermediate_size=128)
    save_quantized(tmp_path, stock, FP8, encode)
    with pytest.warns(UserWarning, match="stay in float32, such as .*Add load_in_4bit"):
        model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_packed_and_close(model, stock, ".experts.")


def test_llama4s_experts_as_separate_layers(tmp_path):
    write, quantization, *_ = LAYOUTS["compressed"]

    def encode(name, stack):
        owner, tensors = name.rpartition(".")[0], {}
        for index, matrix in enumerate(stack if stack.dim() == 3 else ()):
            kinds = ("gate", "up") if "gate_up" in name else ("down",)
            for kind, rows in zip(kinds, matrix.T.chunk(len(kinds)), strict=True):
                tensors |= as_linear(write, f"{owner}.{index}.{kind}_proj.weight", rows)
        return tensors

    stock = float_model("llama4_text", **SMALL, num_local_experts=2, intermediate_size_mlp=128)
    save_quantized(tmp_path, stock, quantization, encode)
    assert_packed_and_close(AutoModelForCausalLM.from_pretrained(tmp_path), stock, ".experts.")


def test_gpt2s_conv1d_is_stored_as_a_linear(tmp_path):
    def encode(name, values):
        return ".h." in name and values.dim() == 2 and as_linear(gptq()[0], name, values.T)

    stock = float_model("gpt2", **SMALL, max_position_embeddings=32)
    save_quantized(tmp_path, stock, gptq()[1], encode)
    assert_packed_and_close(AutoModelForCausalLM.from_pretrained(tmp_path), stock, ".h.")


@pytest.mark.parametrize("format", [None, "int4"])
def test_scales_without_a_quantization_config_are_refused(tmp_path, format):
    stock = float_model(**SMALL)
    save_quantized(tmp_path, stock, None, lambda n, t: "up_proj.w" in n and as_linear(fp8, n, t))
    with pytest.raises(ValueError, match="up_proj.weight_scale_inv"):
        AutoModelForCausalLM.from_pretrained(tmp_path, load_in_low_bit=format)


def test_the_text_model_of_a_multimodal_checkpoint(tmp_path):
    text = SMALL | {"vocab_size": 264, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=text | {"head_dim": 64, "layer_types": ["full_attention"]},
        vision_config={"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2},
    )
    stock = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    save_quantized(tmp_path, stock, FP8, lambda n, t: "up_proj" in n and as_linear(fp8, n, t))
    assert_packed_and_close(AutoModelForCausalLM.from_pretrained(tmp_path), stock, "up_proj")


@pytest.mark.parametrize(
    "layout, file, content",
    [
        ("nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        ("gptq v2 in activation order", "quantize_config.json", {"checkpoint_format": "gptq_v2"}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
    ],
)
def test_settings_in_a_file_of_their_own_are_found_by_hub_name(tmp_path, layout, file, content):
    repository, commit = tmp_path / "models--some--model", "0" * 40
    folder, write = repository / "snapshots" / commit, LAYOUTS[layout][0]
    stock = float_model(**SMALL)
    save_quantized(folder, stock, None, lambda n, t: "up_proj.w" in n and as_linear(write, n, t))
    (folder / file).write_text(json.dumps(content), "utf-8-sig")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    options = {"cache_dir": tmp_path, "local_files_only": True}
    model = AutoModelForCausalLM.from_pretrained("some/model", **options)
    assert_packed_and_close(model, stock, "up_proj")


def compressed_settings(**weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


def read_layer(tensors, quantization):
    return read_quantized({f"x.{n}": t for n, t in tensors.items()}, quantization, "here")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_a_short_last_block_is_placed_by_the_stated_size(dtype):
    codes, scales = torch.randint(-9, 9, (320, 320)).to(dtype), torch.rand(3, 3)
    tensors, block = {"weight": codes, "weight_scale": scales}, torch.arange(320) // 128
    weight = read_layer(tensors, compressed_settings(block_structure=[128, 128]))["x.weight"]
    assert torch.equal(weight, codes.float() * scales[block][:, block])
    with pytest.raises(ValueError, match="does not say how 3 scales divide 320"):
        read_layer(tensors, compressed_settings())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_tensor_of_a_layer_is_dropped(layout):
    write, quantization, *_ = LAYOUTS[layout]
    tensors = write(32, 256)[0] | {"input_scale": torch.ones(1), "gain": torch.ones(1)}
    assert read_layer(tensors, quantization).keys() == {"x.weight", "x.gain"}
    with pytest.raises(ValueError, match="x from here: it has weight_shift.*not support"):
        read_layer(tensors | {"weight_shift": torch.ones(1)}, quantization)


@pytest.mark.parametrize(
    "layout, absent, quantization",
    [
        ("gptq", "g_idx", {"quant_method": "gptq", "desc_act": True}),
        ("compressed with zeros", "weight_zero_point", compressed_settings(symmetric=False)),
        ("compressed with zeros", "weight_g_idx", compressed_settings(actorder="group")),
    ],
)
def test_a_tensor_that_the_settings_call_for_must_be_there(layout, absent, quantization):
    tensors = LAYOUTS[layout][0](32, 256)[0]
    del tensors[absent]
    with pytest.raises(ValueError, match=f"lacks the {absent}"):
        read_layer(tensors, quantization)


@pytest.mark.parametrize(
    "quantization, name",
    [
        ({"quant_method": "gptq", "rotation": "hadamard"}, "rotation"),
        ({"quant_method": "gptq", "is_marlin_format": True}, "is_marlin_format"),
        ({"quant_method": "awq", "format": "gemv"}, "format='gemv'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (compressed_settings(type="codebook"), "codebook"),
        (compressed_settings(sub_block_structure=[1, 16]), "sub_block_structure"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused(tmp_path, quantization, name):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    with pytest.raises(ValueError, match=f"{name}.*does not support"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "quantization",
    [
        transformers.GPTQConfig(4, dataset="c4", meta={"quantizer": "any"}, model_seqlen=64),
        transformers.AwqConfig(modules_to_not_convert=["gate"]),
        transformers.AutoRoundConfig(),
        transformers.FineGrainedFP8Config(),
        transformers.Mxfp4Config(["lm_head"]),
        transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True),
    ],
    ids=lambda config: type(config).__name__,
)
def test_the_settings_that_transformers_writes_are_known(quantization):
    assert check_settings(json.loads(json.dumps(quantization.to_dict())), "here") is None


@pytest.mark.parametrize("quantization", [None, FP8], ids=["float", "quantized"])
def test_a_tensor_without_a_place_is_harmless_or_refused(tmp_path, quantization):
    stock, layer = float_model("qwen3", **SMALL, num_nextn_predict_layers=1), "model.layers.0"
    save_quantized(tmp_path, stock, quantization, lambda *_: None)
    tensors = {name: values.clone() for name, values in stock.state_dict().items()}

    def load(*names, without=None, value=1.0, **options):
        extra = {name: torch.full((128,), value) for name in names}
        rewrite(tmp_path, {n: t for n, t in (tensors | extra).items() if n != without})
        return AutoModelForCausalLM.from_pretrained(tmp_path, load_in_low_bit="sym_int8", **options)

    harmless = f"{layer}.self_attn.rotary_emb.inv_freq", "v_head.weight", "model.layers.1.enorm"
    logits = load(*harmless)(IDS).logits
    assert torch.equal(load(f"{layer}.mlp.up_proj.bias", value=0.0)(IDS).logits, logits)
    assert torch.equal(load("model.layers.2.x", num_hidden_layers=1)(IDS).logits, logits)
    for name in (f"{layer}.mlp.up_proj.bias", f"{layer}.mlp.act.scales", "model.layers.2.x"):
        with pytest.raises(ValueError, match=f"{name} .* no place"):
            load(name)
    with pytest.raises(ValueError, match="model.norm.weight .* missing"):
        load(without="model.norm.weight")


def bigdl_bytes(weight, format):
    blocks = weight.float().unflatten(1, (-1, 64))
    if format == "sym_int8":
        scales = blocks.abs().amax(-1, keepdim=True) / 127
        levels = (blocks / scales).nan_to_num().round()
        return torch.cat(
            (scales.view(torch.uint8), levels.to(torch.int8).view(torch.uint8)), -1
        ).flatten(), levels * scales
    lowest = blocks.amin(-1, keepdim=True).half() * (format == "asym_int4")
    scales = (blocks.abs().amax(-1, keepdim=True) / 7).half()
    offset = 8 * (format == "sym_int4")
    codes = ((blocks - lowest) / scales + offset).nan_to_num().round().clamp(0, 15).to(torch.uint8)
    header = [scales.view(torch.uint8), *([] if offset else [lowest.view(torch.uint8)])]
    return torch.cat((*header, codes[..., :32] | codes[..., 32:] << 4), -1).flatten(), (
        codes.float() - offset
    ) * scales + lowest


def save_as_bigdl(folder, tensors, format):
    for file in [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*")]:
        file.unlink()
    torch.save(tensors, folder / "pytorch_model.bin")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"bigdl_transformers_low_bit": format}))


@pytest.mark.parametrize("format", ["sym_int4", "asym_int4", "sym_int8"])
def test_bigdl_with_merged_projections_and_a_padded_mlp(tmp_path, format):
    stock = float_model("qwen2", hidden_size=256, head_dim=64, intermediate_size=192)
    stock.save_pretrained(tmp_path)
    tensors = stock.state_dict()
    for name, weight in stock.state_dict().items():
        if weight.dim() == 2 and "embed" not in name:
            padding = (0, 64) if "down" in name else (0, 0, 0, 64 * ("mlp" in name))
            tensors[name], values = bigdl_bytes(torch.nn.functional.pad(weight, padding), format)
            weight.copy_(values.flatten(1)[: len(weight), : weight.shape[1]])
    for name in [name for name in tensors if "q_proj" in name]:
        tensors[name.replace("q_proj", "qkv_proj")] = torch.cat(
            [tensors.pop(name.replace("q_proj", f"{x}_proj")) for x in "qkv"]
        )
    save_as_bigdl(tmp_path, tensors, format)
    check_loaded(AutoModelForCausalLM.load_low_bit(tmp_path), stock, tmp_path)


@pytest.mark.parametrize("family", ["phi3", "mixtral"])
def test_bigdl_with_a_split_mlp_or_experts(tmp_path, family):
    stock = float_model(family, **SMALL | {"intermediate_size": 192, "head_dim": 32})
    stock.save_pretrained(tmp_path)
    floats = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    tensors = dict(floats)
    for name, weight in floats.items():
        if ".layers." in name and weight.dim() == 2 and ".gate." not in name:
            data, values = bigdl_bytes(tensors.pop(name), "sym_int4")
            weight.copy_(values.flatten(1))
            names = dict.fromkeys(name.replace("gate_up", half) for half in ("gate", "up"))
            tensors |= dict(zip(names, data.chunk(len(names)), strict=True))
    rewrite(tmp_path, floats)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path)
    save_as_bigdl(tmp_path, tensors, "sym_int4")
    assert_packed_and_close(AutoModelForCausalLM.load_low_bit(tmp_path), stock, ".layers.")


def test_bigdl_chatglm2(shared_data, tmp_path):
    tiny = runpy.run_path(str(shared_data / "chatglm/make_tiny.py"))
    tiny["write"](tmp_path)
    tensors, values = tiny["tensors"](0), {}
    for name, weight in list(tensors.items()):
        if weight.dim() == 2 and "embedding" not in name:
            tensors[name], values[name] = bigdl_bytes(weight, "sym_int4")
    merged = "transformer.encoder.layers.1.mlp.dense_h_to_4h.weight"
    halves = (merged.replace("dense_h_to_4h", half) for half in ("gate_proj", "up_proj"))
    tensors |= dict(zip(halves, tensors.pop(merged).chunk(2), strict=True))
    save_as_bigdl(tmp_path, tensors, "sym_int4")
    model = lowbit_llm.AutoModel.load_low_bit(tmp_path, trust_remote_code=True)
    assert torch.equal(model.model.layers[1].mlp.gate_up_proj.weight, values[merged].flatten(1))
    assert {weight.format for weight in explain(model).weights} == {"sym_int4", "float32"}
    assert model.chat(lowbit_llm.AutoTokenizer.from_pretrained(tmp_path), "你好", max_new_tokens=3)[
        0
    ]


UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gptq")
    write_checkpoint(folder, "gptq")
    return folder


@pytest.mark.parametrize(
    "edit, fields, message",
    [
        (lambda t: t.pop(f"{UP}.scales"), {}, f"{UP} .* lacks 'scales'"),
        (lambda t: t[f"{UP}.scales"].fill_(float("inf")), {}, f"{UP}.weight holds NaN"),
        (lambda t: t[f"{UP}.g_idx"].fill_(99), {}, f"{UP} .* do not fall into its 2 groups"),
        (
            lambda t: t.update({f"{UP}.qweight": t[f"{UP}.qweight"][:9]}),
            {},
            f"{UP} .* do not fill 256 columns",
        ),
        (lambda t: None, {"intermediate_size": 512}, "mlp.* has shape"),
        (lambda t: None, {"num_hidden_layers": 3}, "layers.2.* missing"),
        (lambda t: None, {"quantization_config": {"quant_method": "aqlm"}}, "quantized with aqlm"),
        (
            lambda t: None,
            {"quantization_config": {"quant_method": "gptq", "checkpoint_format": "marlin"}},
            "'marlin'",
        ),
        (lambda t: None, {"bigdl_transformers_low_bit": "nf3"}, "by BigDL in nf3"),
    ],
)
def test_a_lying_checkpoint_is_named(healthy, tmp_path, edit, fields, message):
    shutil.copytree(healthy, tmp_path, dirs_exist_ok=True)
    tensors = {
        name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    edit(tensors)
    rewrite(tmp_path, tensors, **fields)
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(tmp_path)


EDITS = [
    lambda t: None,
    lambda t: t.flatten(),
    lambda t: t[None],
    lambda t: t[: len(t) // 2] if t.dim() else t,
    lambda t: t[..., :-1] if t.dim() else t,
    lambda t: t[..., :0] if t.dim() else t,
    lambda t: t.mT if t.dim() > 1 else torch.stack((t, t)),
    lambda t: t.float(),
    lambda t: t.float().long() + 2**40,
    lambda t: t.float().to(torch.uint8),
    lambda t: -t.float().int(),
]


@settings(max_examples=600)
@given(layout=st.sampled_from(list(LAYOUTS)), which=st.integers(0, 9), edit=st.sampled_from(EDITS))
def test_fuzzed_layers_are_read_or_refused(layout, which, edit):
    write, quantization, *_ = LAYOUTS[layout]
    tensors, _ = write(32, 256)
    name = list(tensors)[which % len(tensors)]
    tensors[name] = edit(tensors[name])
    try:
        state = read_quantized(
            {f"x.{n}": t for n, t in tensors.items() if t is not None}, quantization, "here"
        )
    except ValueError as error:
        assert "Cannot read x from here" in str(error)
    else:
        weight = state.get("x.weight", torch.zeros(1))
        assert weight.clone().shape == weight.shape
