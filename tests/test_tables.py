"""Qwen4's n-gram table stays in its files. It is far larger than the rest of these models."""

import copy
import json
import pickle
import shutil
import sys

import gguf
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import byte_tokenizer, float_model, random_ids, relative_error
from tiny_families import HYBRID

import lowbit_llm
from lowbit_llm import AutoModelForCausalLM
from lowbit_llm.checkpoints import tables
from lowbit_llm.nn.mapped_table import Shard, Table, install_table
from lowbit_llm.replies.fingerprint import fingerprint
from lowbit_llm.verify.reference import load_original

pytestmark = [
    pytest.mark.skipif(not hasattr(transformers, "Qwen4MoeTextConfig"), reason="needs Qwen4"),
    pytest.mark.filterwarnings("ignore:.*(not fused|No tokenizer|stay in float32)"),
]

OWNER = "model.layers.0.ple.ple_embedding"
NAME = f"{OWNER}.ngram_embedding"
IDS, PARTS, WIDTH = random_ids(1, 12), 8, 160
FIELDS = {
    **HYBRID,
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "hc_lowrank": 16,
    "indexer_head_dim": 64,
    "ple_layer_ids": [1],
    "heads_per_ngram": 1,
    "ple_embed_dim": 2 * WIDTH,
    "ngram_vocab_size_base": 1000,
    "split_ngram_parts": PARTS,
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("qwen4"), float_model("qwen4_moe_text", **FIELDS)
    model.bfloat16().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model.float(), folder


@pytest.fixture
def rows_read(monkeypatch):
    """How many rows each read of a table takes. transformers is not to join one either."""
    counts, stored = [], Table.stored
    monkeypatch.setattr(
        Table, "stored", lambda self, rows: counts.append(len(rows)) or stored(self, rows)
    )
    joining = transformers.core_model_loading.Concatenate
    join = joining.convert

    def join_others(self, *args, **kwargs):
        assert self.num_shards_attribute is None
        return join(self, *args, **kwargs)

    monkeypatch.setattr(joining, "convert", join_others)
    return counts


def rewritten(source, folder, change, settings=None):
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config |= {"quantization_config": settings} if settings else {}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def all_rows(model):
    module = model.get_submodule(NAME)
    rows, few = module(torch.arange(module.num_embeddings)), torch.randint(2048, (2, 16))
    assert torch.equal(module(few), rows[few])
    return rows


@torch.no_grad()
def test_it_keeps_its_values_through_saves_and_is_never_read_whole(
    original, tmp_path, rows_read, monkeypatch
):
    stock, folder = original
    monkeypatch.setattr(tables, "_LEAST_FILE_BYTES", 100_000)
    model = AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True)
    logits, first = model(IDS).logits, fingerprint(model)
    assert relative_error(load_original(str(folder))(IDS).logits, stock(IDS).logits) < 0.02
    for _ in range(2):  # the second replaces the files that the model reads
        model.save_low_bit(tmp_path)
        before, model = model, AutoModelForCausalLM.load_low_bit(tmp_path)
        assert torch.equal(model(IDS).logits, logits) and torch.equal(before(IDS).logits, logits)
    table = model.get_submodule(NAME).table
    assert len(table.shards) == len(list(tmp_path.glob("*-table-*"))) == 7
    assert copy.deepcopy(model).get_submodule(NAME).table is table
    assert fingerprint(model).weights == first.weights
    report = next(each for each in lowbit_llm.explain(model).weights if each.name == NAME)
    assert (report.format, report.nbytes) == ("bfloat16, mapped", 2 * 2048 * WIDTH)
    assert max(rows_read) < 1024

    assert torch.equal(all_rows(model), all_rows(stock))
    hashes = [each.get_submodule(OWNER).layer_multipliers for each in (model, stock)]
    assert torch.equal(*hashes) and not torch.equal(hashes[0], hashes[0].float().long())
    plain = lowbit_llm.dequantize(model)
    assert type(plain.get_submodule(NAME)) is torch.nn.Embedding
    assert torch.equal(plain.get_parameter(f"{NAME}.weight"), all_rows(stock))
    assert relative_error(logits, plain(IDS).logits) < 0.05

    monkeypatch.undo()
    model.save_low_bit(tmp_path)
    assert len(list(tmp_path.glob("*-table-*"))) == 1


def test_a_model_converted_in_memory_has_the_same_table_and_shows_another(original, tmp_path):
    model = lowbit_llm.optimize_model(copy.deepcopy(original[0]), "sym_int4")
    model.save_low_bit(tmp_path, variant="small", max_shard_size="200KB")
    model = AutoModelForCausalLM.load_low_bit(tmp_path, variant="small")
    module, before = model.get_submodule(NAME), fingerprint(model)
    assert torch.equal(all_rows(model), all_rows(original[0]))
    assert torch.equal(pickle.loads(pickle.dumps(module))(IDS), module(IDS))
    for row in (-1, module.num_embeddings):
        with pytest.raises(IndexError, match="rows 0 to 2047"):
            module(torch.tensor([row]))
    install_table(module, Table([Shard(-all_rows(model))], is_in_files=False))
    assert fingerprint(model) != before


def test_a_save_with_the_table_packed_whole_still_opens(original, tmp_path, monkeypatch):
    monkeypatch.setattr("lowbit_llm.quantize.conversion.adopt_tables", lambda model: None)
    model = lowbit_llm.optimize_model(copy.deepcopy(original[0]), "sym_int8")
    model.save_low_bit(tmp_path)
    assert load_file(tmp_path / "model.safetensors")[f"{NAME}.weight"].dtype == torch.int8
    assert torch.equal(all_rows(AutoModelForCausalLM.load_low_bit(tmp_path)), all_rows(model))


@pytest.mark.parametrize("scaled", ["whole", "rows", "blocks", "gguf"])
def test_a_quantized_table_keeps_its_bytes(scaled, original, tmp_path, rows_read):
    expected = []

    def quantize(tensors):
        for name in (f"{NAME}.shard_{part}.weight" for part in range(PARTS)):
            if scaled == "gguf":
                kind = gguf.GGMLQuantizationType.Q4_0
                blocks = gguf.quants.quantize(tensors.pop(name).float().numpy(), kind)
                tensors[name.replace("weight", "gguf_Q4_0")] = torch.from_numpy(blocks)
                expected.append(torch.from_numpy(gguf.quants.dequantize(blocks, kind)))
                continue
            codes = tensors[name] = (tensors[name] * 100).to(torch.float8_e4m3fn)
            if scaled == "whole":
                scales = tensors[f"{NAME}.weight_scale"] = torch.tensor([0.01]).bfloat16()
            elif scaled == "rows":
                scales = tensors[f"{name}_scale"] = torch.rand(len(codes), 1) / 50
            else:
                blocks = tensors[f"{name}_scale_inv"] = torch.rand(2, 2) / 50
                scales = blocks.repeat_interleave(128, 0).repeat_interleave(128, 1)[:, :WIDTH]
            expected.append(codes.float() * scales.float())

    settings = {"quant_method": "fp8", "modules_to_convert": ["ngram_embedding"]}
    source = rewritten(original[1], tmp_path / "fp8", quantize, settings)
    model = AutoModelForCausalLM.from_pretrained(source)
    assert max(rows_read) < 1024
    model.save_low_bit(tmp_path / "saved")
    for each in (model, AutoModelForCausalLM.load_low_bit(tmp_path / "saved")):
        assert torch.equal(all_rows(each), torch.cat(expected))
        assert each.get_submodule(NAME).table.nbytes < 1.15 * 2048 * WIDTH


@pytest.mark.parametrize(
    ("absent", "said"),
    [([3], "lacks shard 3"), ([7], r"shape \(1792, 160\) where"), (range(PARTS), "it is missing")],
)
def test_a_table_without_all_its_shards_is_refused(absent, said, original, tmp_path):
    def remove(tensors):
        for part in absent:
            del tensors[f"{NAME}.shard_{part}.weight"]

    with pytest.raises(ValueError, match=f"ngram_embedding.*{said}"):
        source = rewritten(original[1], tmp_path / "damaged", remove)
        AutoModelForCausalLM.from_pretrained(source, load_in_4bit=True)


def mapping_of(tensor):
    """The lines of /proc/self/smaps for the middle of a tensor, by their first word."""
    address, found, is_inside = tensor.data_ptr() + tensor.nbytes // 2, {}, False
    with open("/proc/self/smaps") as lines:
        for first, *rest in map(str.split, lines):
            if not first.endswith(":"):
                is_inside = address in range(*(int(end, 16) for end in first.split("-")))
                first = "file:"
            found |= {first[:-1]: rest} if is_inside else {}
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_its_pages_are_not_in_memory_after_a_load_or_a_save(original, tmp_path, monkeypatch):
    # The table is five times this much.
    monkeypatch.setattr("lowbit_llm.quantize.memory_check.available_bytes", lambda: 2_500_000)
    source = tmp_path / "large"
    fields = FIELDS | {"ngram_vocab_size_base": 10_000, "split_ngram_parts": 1}
    float_model("qwen4_moe_text", **fields).save_pretrained(source)
    byte_tokenizer().save_pretrained(source)
    model = AutoModelForCausalLM.from_pretrained(source, load_in_4bit=True)
    model.save_low_bit(tmp_path / "saved")
    for each in (model, AutoModelForCausalLM.load_low_bit(tmp_path / "saved")):
        fingerprint(each)
        (shard,) = each.get_submodule(NAME).table.shards
        mapping = mapping_of(shard.data)
        assert mapping["file"][-1].endswith(".safetensors") and "rr" in mapping["VmFlags"]
        assert shard.data.nbytes > 12e6 and mapping["Rss"] == ["0", "kB"]
