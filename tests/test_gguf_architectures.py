"""Files that llama.cpp's converter wrote, against the models that it was given."""

import lzma
import os
import sys
from pathlib import Path

import gguf
import pytest
import torch
from gguf_samples import RECORDED, SAMPLES, patterned, source_model
from tiny import last_call_was_fused, random_ids, relative_error
from transformers import CONFIG_MAPPING

import lowbit_llm
from lowbit_llm.checkpoints.gguf.architectures import architectures, model_types
from lowbit_llm.checkpoints.gguf.config import read_config
from lowbit_llm.checkpoints.gguf.container import local_file, read_gguf
from lowbit_llm.devices.operations import decode
from lowbit_llm.generation.mtp import mtp_layer_of
from lowbit_llm.kernels.memory import is_file_backed
from lowbit_llm.models.patch import find_decoders
from lowbit_llm.nn.mapped_table import mapped_tables

IDS = random_ids(1, 40)
MESSAGES = [{"role": "user", "content": "Hi, 你好"}]


def unpacked(name, folder):
    if SAMPLES[name].model_type not in CONFIG_MAPPING:
        pytest.skip("this transformers lacks the model")
    path = folder / f"{name}.gguf"
    path.write_bytes(lzma.decompress((RECORDED / f"{name}.gguf.xz").read_bytes()))
    return path


def logits_of(model):
    if model.config.model_type != "gemma4_assistant":
        return model(IDS).logits
    shapes = {"sliding_attention": (1, 2, 9, 32), "full_attention": (1, 1, 9, 64)}
    shared = {kind: [patterned(x, shape) for x in "kv"] for kind, shape in shapes.items()}
    inputs, position = patterned("", (1, 1, 256)), torch.tensor([[9]])
    output = model(inputs_embeds=inputs, position_ids=position, shared_kv_states=shared)
    return torch.cat((output.logits, output.last_hidden_state), -1)


def typical_error(logits, expected):
    """Rounding sends the odd token to other experts or keys."""
    return ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


@pytest.mark.parametrize("name", SAMPLES)
@torch.no_grad()
@pytest.mark.slow(1)
def test_a_converted_file_loads_packed_and_computes_the_same(tmp_path, name):
    path, sample = unpacked(name, tmp_path), SAMPLES[name]
    model, tokenizer = lowbit_llm.AutoModelForCausalLM.from_gguf(path)
    assert {sample.model_type, model.config.get_text_config().model_type} <= model_types()
    expected = logits_of(source_model(sample))
    assert relative_error(logits_of(lowbit_llm.dequantize(model)), expected) < 1e-4
    if any(find_decoders(model)) and name != "gemma4_assistant":  # it is fused beside its target
        assert typical_error(logits_of(model), expected) < 0.1 and all(last_call_was_fused(model))

    in_float = sum(each.numel() for each in model.parameters() if each.is_floating_point())
    tensors = read_gguf(str(path), local_file).tensors.values()
    assert in_float <= sum(each.n_elements for each in tensors if each.data.dtype.kind == "f")

    chats = (each.apply_chat_template(MESSAGES) for each in (tokenizer, sample.tokenizer()))
    assert next(chats)["input_ids"] == next(chats)["input_ids"]


@pytest.mark.parametrize(
    "name, module", [("qwen4_exp", "index_qk_proj"), ("gemma4_e2b", "per_layer_model_projection")]
)
@torch.no_grad()
def test_what_llama_quantize_leaves_in_float_is_fused(tmp_path, name, module):
    model, _ = lowbit_llm.AutoModelForCausalLM.from_gguf(
        unpacked(name, tmp_path), optimize_model="require", modules_to_not_convert=[module]
    )
    assert any(module in n and each.is_floating_point() for n, each in model.named_parameters())
    assert typical_error(logits_of(model), logits_of(source_model(SAMPLES[name]))) < 0.1


@pytest.mark.parametrize("name", ["glm4_moe", "glm4_moe_lite", "deepseek_v32", "qwen4_exp"])
def test_the_prediction_layer_is_the_checkpoints(tmp_path, name):
    layer = mtp_layer_of(lowbit_llm.AutoModelForCausalLM.from_gguf(unpacked(name, tmp_path))[0])
    expected = source_model(SAMPLES[name]).model.layers[1].state_dict(prefix="layers.0.")
    if name == "qwen4_exp":
        norms = (
            patterned("pre_fc_norm_embedding.weight", [128]) + 1,
            patterned("pre_fc_norm_hidden.weight", [256]) + 1,
        )
        halves = [patterned(f"fc_{x}.weight", (128, 128)) for x in ("embedding", "hidden")]
        joint = *norms, torch.cat(halves, 1)
    else:
        norms = [patterned(f"{x}norm.weight", [128]) for x in "eh"]
        joint = *norms, patterned("eh_proj.weight", (128, 256))
        expected["norm.weight"] = patterned("shared_head.norm.weight", [128])
    assert all(map(torch.equal, (*layer.norms, decode(layer.projection)), joint))
    found = lowbit_llm.dequantize(layer.block).state_dict()
    del found["embed_tokens.weight"]
    mixer = {n: patterned(n, each.shape) for n, each in found.items() if "connection_mixer" in n}
    torch.testing.assert_close(dict(found), expected | mixer)


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and /proc")
def test_the_ngram_table_stays_in_a_file_that_is_larger_than_memory(tmp_path):
    os.truncate(path := unpacked("qwen4_exp", tmp_path), 2**40)
    model, _ = lowbit_llm.AutoModelForCausalLM.from_gguf(path)
    path.unlink()
    (table,) = mapped_tables(model).values()
    assert table.format == "q8_0" and is_file_backed(table.shards[0].data[0])
    assert model.generation_config.eos_token_id == [47, 258]


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("qwen4_exp", {"qwen4exp.ple.head_offsets": [0, 53, 112, 250]}, "do not fit their table"),
        ("qwen4_exp", {"qwen4exp.ple.heads_per_ngram": 2**30}, "do not fit their table"),
        ("qwen4_exp", {"qwen4exp.attention.compress_ratios": [0, 4, 2]}, "differs between layers"),
        ("qwen4_exp", "per_layer_token_embd", "converted without its n-gram table"),
        ("muse_glimmer", {"muse-glimmer.embedding_length": 2**30}, "embedding_length=1073741824"),
        ("flint", {"flint.attention.rope_pattern": [True, True]}, "not those with a window"),
        ("mimo_v2_flash", {"mimo2.attention.head_count_kv": 2}, "twice the others' key heads"),
        ("glm4_moe", "blk.0", "prediction layer alone"),
        ("glm4_moe", {"glm4moe.expert_group_count": 3}, "1 of 3 groups of 8 experts"),
        ("gemma4_12b", {"gemma4.rope.freq_base_swa": 0.0}, "rope.freq_base_swa is 0"),
        ("gemma4_12b", {"gemma4.rope.dimension_count_swa": 16}, "dimension_count_swa=16"),
    ],
)
def test_a_file_that_cannot_run_is_refused_by_name(tmp_path, name, change, message):
    """A change is new metadata, or the start of the names of tensors to leave out."""
    file = read_gguf(str(unpacked(name, tmp_path)), local_file)
    if isinstance(change, str):
        file.tensors = {n: each for n, each in file.tensors.items() if not n.startswith(change)}
    else:
        file.metadata.update(change)
    with pytest.raises(ValueError, match=message):
        read_config(file, {})


def test_latent_attention_is_fused_though_its_halves_are_in_float(tmp_path, monkeypatch):
    file = read_gguf(str(path := unpacked("deepseek_v3", tmp_path)), local_file)
    for name, tensor in file.tensors.items():
        if name.endswith(("attn_k_b.weight", "attn_v_b.weight")):
            data = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
            file.tensors[name] = tensor._replace(
                data=data, tensor_type=gguf.GGMLQuantizationType.F32
            )
    monkeypatch.setattr("lowbit_llm.checkpoints.gguf.container.read_gguf", lambda *_: file)
    with pytest.warns(UserWarning, match="converted to sym_int8"):
        lowbit_llm.AutoModelForCausalLM.from_gguf(path, optimize_model="require")


def test_the_docs_list_every_architecture():
    page = (Path(__file__).parents[1] / "docs" / "other-checkpoints.md").read_text("utf-8")
    assert [name for name in architectures() if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    "name, copied",
    [("nemotron_h_moe", [2, 1]), ("hy_v3", [1]), ("mellum", [1]), ("exaone_moe", [1])],
)
def test_the_prediction_block_holds_the_layers_that_were_copied_there(tmp_path, name, copied):
    model, _ = lowbit_llm.AutoModelForCausalLM.from_gguf(unpacked(name, tmp_path))
    found = lowbit_llm.dequantize(mtp_layer_of(model).block).layers
    source = source_model(SAMPLES[name]).model.layers
    for ours, index in zip(found, copied, strict=True):
        torch.testing.assert_close(ours.state_dict(), source[index].state_dict(), rtol=0, atol=0)
