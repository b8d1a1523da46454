"""GGUF files of Qwen3.5 and Qwen3-Next, laid out as llama.cpp's converter does it."""

import gguf
import pytest
import torch
from hybrids import hybrid_model, prediction_block
from test_gguf import Type, tokenizer_fields
from tiny import random_ids, relative_error

import lowbit_llm
from lowbit_llm import AutoModelForCausalLM, cli, explain
from lowbit_llm.checkpoints.gguf.container import GGUFFile
from lowbit_llm.checkpoints.gguf.tokenizer import read_tokenizer
from lowbit_llm.devices.operations import decode
from lowbit_llm.generation.mtp import mtp_layer_of
from lowbit_llm.generation.runtime import origin_of

IDS = random_ids(1, 12)
FAMILY = {"qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text", "qwen3next": "qwen3_next"}
KEY_HEADS, KEYS, VALUES = 2, 32, 192  # as in hybrids.py
NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
    **{f"mlp.experts.{x}_proj": f"ffn_{x}_exps" for x in ("gate_up", "down")},
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}
ENDINGS = {"ssm_a": "", "ssm_dt": ".bias"}


def tiled(rows):
    return rows.unflatten(0, (KEY_HEADS, 3, -1)).transpose(0, 1).flatten(0, 2)


def block_tensors(layer, architecture, merged):
    """`merged` chooses the layouts with fewer tensors."""
    own = {NAMES[name.removesuffix(".weight")]: t for name, t in layer.state_dict().items()}
    own |= {name: t + 1 for name, t in own.items() if "norm" in name and name != "ssm_norm"}
    if "ssm_a" in own:
        own["ssm_a"], own["ssm_conv1d"] = -own["ssm_a"].exp(), own["ssm_conv1d"][:, 0]
    if "attn_gate" in own:
        for name in ("attn_gate", "ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"):
            own[name] = tiled(own[name])
        for name in ("attn_qkv", "ssm_conv1d"):
            own[name] = torch.cat((own[name][: 2 * KEYS], tiled(own[name][2 * KEYS :])))
        own["ssm_out"] = tiled(own["ssm_out"].T).T
        if merged:
            own["attn_qkv_gate"] = torch.cat((own.pop("attn_qkv"), own.pop("attn_gate")))
            own["ssm_beta_alpha"] = torch.cat((own.pop("ssm_beta"), own.pop("ssm_alpha")))
    if "ssm_in" in own and not merged:
        sizes = [size // KEY_HEADS for size in (KEYS, KEYS, VALUES, VALUES)]
        parts = own.pop("ssm_in").unflatten(0, (KEY_HEADS, -1)).split(sizes, 1)
        *qkv, own["attn_gate"] = (part.flatten(0, 1) for part in parts)
        own["attn_qkv"] = torch.cat(qkv)
    if "attn_q" in own and merged:
        own["attn_qkv"] = torch.cat([own.pop(f"attn_{x}") for x in "qkv"])
    if architecture != "qwen35" and not merged:
        own["ffn_gate_exps"], own["ffn_up_exps"] = own.pop("ffn_gate_up_exps").chunk(2, 1)
        own["ffn_gate_inp_shexp"] = own["ffn_gate_inp_shexp"][0]
    return {name + ENDINGS.get(name, ".weight"): tensor for name, tensor in own.items()}


def on_a_grid(values):
    """Values that Q4_0 and Q5_0 hold exactly, in whatever order their blocks come."""
    blocks = (values * 32).round().clamp(-7, 7).unflatten(-1, (-1, 32))
    blocks[..., 0] = -8
    return blocks.flatten(-2) / 32


def write_hybrid(path, architecture, merged=False, kinds=(), edit=None):
    """Returns the stock model and prediction block with the file's values, and the joint's."""
    family = FAMILY[architecture]
    model, block = hybrid_model(family).requires_grad_(False), prediction_block(family)
    for name, values in (model.state_dict() | block.state_dict(prefix="mtp.")).items():
        if values.dim() > 1 and "conv1d" not in name:
            values.copy_(on_a_grid(values))
    joint = torch.rand(128) + 0.5, torch.rand(128) + 0.5, on_a_grid(torch.randn(128, 256) / 8)
    tensors = {
        "token_embd.weight": model.model.embed_tokens.weight,
        "output_norm.weight": model.model.norm.weight + 1,
        "output.weight": model.lm_head.weight,
        "blk.2.nextn.shared_head_norm.weight": block.norm.weight.detach() + 1,
    }
    for name, tensor in zip(("enorm", "hnorm", "eh_proj"), joint, strict=True):
        tensors[f"blk.2.nextn.{name}.weight"] = tensor
    for index, layer in enumerate([*model.model.layers, *block.layers]):
        own = block_tensors(layer, architecture, merged)
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in own.items()}
    fields = {
        "block_count": 3,
        "nextn_predict_layers": 1,
        "context_length": 16384,
        "embedding_length": 128,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.key_length": 64,
        "attention.value_length": 64,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": 32,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 16,
        "ssm.group_count": KEY_HEADS,
        "ssm.time_step_rank": 6,
        "ssm.inner_size": VALUES,
        "full_attention_interval": 4 if merged else 2,
    }
    if merged:
        fields["attention.recurrent_layers"] = [True, False, False]
    if architecture != "qwen3next":
        fields["rope.dimension_sections"] = [6, 5, 5, 0]
    if architecture == "qwen35":
        fields["feed_forward_length"] = 128
    else:
        fields |= {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 64}
        fields["expert_shared_feed_forward_length"] = 96
    if edit:
        edit(fields, tensors)
    fields = {f"{architecture}.{key}": value for key, value in fields.items()} | tokenizer_fields()
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in fields.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        is_small = tensor.dim() == 1 or "conv1d" in name or "gate_inp" in name
        kind = Type.F32 if is_small else dict(kinds).get(name.split(".")[-2], Type.Q4_0)
        data = gguf.quants.quantize(tensor.contiguous().numpy(), kind)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model, block, joint


def assert_same_values(model, stock):
    """Norms and A_log have been through a sum or an exponential."""
    expected = stock.state_dict()
    for name, values in lowbit_llm.dequantize(model).state_dict().items():
        if values.dim() == 1:
            torch.testing.assert_close(values, expected[name], msg=name)
        elif len(values) > 1 or "embed_tokens" not in name:  # a prediction block has no embedding
            assert torch.equal(values, expected[name]), name


@pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:.*stay in float32.*out_proj", "ignore:.*out_proj is not low-bit"
)
@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("architecture", FAMILY)
def test_a_file_and_its_prediction_layer_load_packed(tmp_path, architecture, merged):
    kinds = {"ssm_out": Type.F32} if merged else {}
    stock, block, joint = write_hybrid(tmp_path / "a.gguf", architecture, merged, kinds)
    model, _ = AutoModelForCausalLM.from_gguf(tmp_path / "a.gguf")
    assert model.config.model_type == FAMILY[architecture]
    assert_same_values(model, stock)
    in_float = {
        n.split(".")[-2]
        for n, p in model.named_parameters()
        if p.dim() > 1 and p.is_floating_point()
    }
    assert in_float <= {"conv1d", "gate", "shared_expert_gate", *["out_proj"] * merged}
    assert {weight.format for weight in explain(model).weights} <= {"q4_0", "float32"}
    assert [layer.fused for layer in explain(model).layers] == [not merged, True]
    expected = stock(IDS).logits
    assert relative_error(lowbit_llm.dequantize(model)(IDS).logits, expected) < 1e-4
    mtp_layer = mtp_layer_of(model)
    assert_same_values(mtp_layer.block, block)
    assert all(map(torch.equal, (*mtp_layer.norms, decode(mtp_layer.projection)), joint))


def test_reordered_inputs_are_multiplied_and_saved(tmp_path):
    stock, *_ = write_hybrid(tmp_path / "a.gguf", "qwen35")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="a.gguf")
    assert model.config.rope_parameters["mrope_section"] == [6, 5, 5]
    inputs = torch.randn(5, VALUES)
    outputs = (each.model.layers[0].linear_attn.out_proj(inputs) for each in (model, stock))
    assert relative_error(*outputs) < 0.02
    model.save_low_bit(tmp_path / "saved")
    loaded = AutoModelForCausalLM.load_low_bit(tmp_path / "saved")
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    assert torch.equal(mtp_layer_of(loaded).projection.data, mtp_layer_of(model).projection.data)
    assert cli.main(["generate", str(tmp_path / "a.gguf"), "Hi", "--max-new-tokens", "2"]) == 0


def test_qwen3_next_keeps_parts_of_different_types(tmp_path):
    stock, *_ = write_hybrid(tmp_path / "a.gguf", "qwen3next", kinds={"attn_qkv": Type.Q5_0})
    model, tokenizer = AutoModelForCausalLM.from_gguf(tmp_path / "a.gguf")
    assert {weight.format for weight in explain(model).weights} == {"q4_0", "q5_0", "float32"}
    assert relative_error(lowbit_llm.dequantize(model)(IDS).logits, stock(IDS).logits) < 1e-4
    model.save_low_bit(tmp_path / "saved")
    loaded = AutoModelForCausalLM.load_low_bit(tmp_path / "saved")
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    for saved in (
        lowbit_llm.AutoTokenizer.from_pretrained(tmp_path / "saved"),
        origin_of(loaded).tokenizer,
    ):
        assert words(saved, "हिन्दी") == words(tokenizer, "हिन्दी")


def words(tokenizer, text):
    splitter = tokenizer.backend_tokenizer.pre_tokenizer
    return [text[start:end] for _, (start, end) in splitter.pre_tokenize_str(text)]


def test_qwen35_keeps_combining_marks_in_their_words():
    fields = tokenizer_fields() | {"tokenizer.ggml.pre": "qwen35"}
    tokenizer = read_tokenizer(GGUFFile("", fields, {}))
    assert words(tokenizer, "हिन्दी 12") == ["हिन्दी", " ", "1", "2"]
    assert tokenizer.encode("e\u0301") == tokenizer.encode("é")


def test_a_replaced_file_gives_no_prediction_layer(tmp_path):
    write_hybrid(tmp_path / "a.gguf", "qwen35"), write_hybrid(tmp_path / "b.gguf", "qwen35")
    model, _ = AutoModelForCausalLM.from_gguf(tmp_path / "a.gguf")
    (tmp_path / "b.gguf").replace(tmp_path / "a.gguf")
    with pytest.warns(UserWarning, match="without its multi-token-prediction layer"):
        model.save_low_bit(tmp_path / "saved")


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda fields, _: fields.update({"ssm.group_count": 4}), "6 value heads do not fit"),
        (lambda fields, _: fields.update({"ssm.state_size": 2**30}), "ssm_conv1d lacks"),
        (lambda fields, _: fields.update({"full_attention_interval": 1}), "ssm_.* no known place"),
        (lambda _, tensors: tensors.pop("blk.0.ssm_a"), "lacks 'ssm_a'"),
        (lambda _, tensors: tensors.update({"blk.0.ssm_a": -torch.ones(7)}), "ssm_a has 7 rows"),
        (lambda _, tensors: tensors["blk.0.ssm_a"].neg_(), "A_log holds NaN"),
    ],
)
def test_a_file_that_contradicts_itself_is_refused(tmp_path, edit, message):
    write_hybrid(tmp_path / "a.gguf", "qwen35", edit=edit)
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_gguf(tmp_path / "a.gguf")
