"""Exports through llama.cpp's converter, which pip fetches, for each architecture that we read."""

import dataclasses
import re

import pytest
import torch
from gguf_samples import SAMPLES, Sample, convert_folder, save_as_released, source_model
from hybrids import hybrid_model
from test_gguf_architectures import logits_of, unpacked
from tiny import relative_error

import lowbit_llm
from lowbit_llm import AutoModelForCausalLM
from lowbit_llm.checkpoints.gguf.container import local_file, read_gguf
from lowbit_llm.exporting import llama_cpp
from lowbit_llm.loading.auto import auto_class_for

pytestmark = [pytest.mark.slow(60), pytest.mark.filterwarnings("ignore")]
# docs/export.md names them.
REFUSED = {("stablelm_12b", "folder"), ("stablelm_12b", "file"), ("sarvam_moe", "file")}
# In fields that they do not use, or that the recorded file has wrong.
DESCRIBED_OTHERWISE = {"cohere2_moe", "granite_4_h_micro", "granite_4_micro", "qwen4_exp", "youtu"}


@torch.no_grad()
def exported(model, sample, folder, monkeypatch):
    # The converter knows only released tokenizers, so it must be told about the tiny one.
    monkeypatch.setattr(
        llama_cpp, "convert", lambda script, *rest: convert_folder(script.parent, sample, *rest)
    )
    lowbit_llm.export(model, path := folder / "out.gguf", dtype="f32", tokenizer=sample.tokenizer())
    both = model, AutoModelForCausalLM.from_gguf(path)[0]
    assert relative_error(*(logits_of(lowbit_llm.dequantize(each)) for each in both)) < 1e-4
    return path


def settings_of(path, layers):
    """Without those of an MTP layer, which an export lacks."""
    metadata = dict(read_gguf(str(path), local_file).metadata)
    return {
        key: value[:layers] if isinstance(value, list) else value
        for key, value in metadata.items()
        if not re.search("^(general|tokenizer|GGUF)|block_count|nextn", key)
    }


@pytest.mark.parametrize(
    "name, source", sorted({(n, s) for n in SAMPLES for s in ("folder", "file")} - REFUSED)
)
def test_an_export_is_what_the_converter_makes_of_the_original(tmp_path, monkeypatch, name, source):
    sample, file = SAMPLES[name], unpacked(name, tmp_path)
    if source == "file":
        model, _ = AutoModelForCausalLM.from_gguf(file)
    else:
        # These two fields were changed only for the converter's sake.
        saved = {k: v for k, v in sample.saved.items() if k not in ("model_type", "architectures")}
        released, folder = dataclasses.replace(sample, saved=saved), tmp_path / "original"
        save_as_released(released, source_model(sample), folder)
        model = auto_class_for(str(folder)).from_pretrained(folder, load_in_low_bit="sym_int8")
    config = model.config.get_text_config()
    if name == "qwen4_exp":
        config.split_ngram_parts = 2  # its tiny table has too few rows for the usual 512
    paths = exported(model, sample, tmp_path, monkeypatch), file
    # llama.cpp goes by some settings that our reader has no need of.
    ours, theirs = (settings_of(path, config.num_hidden_layers) for path in paths)
    differing = {key for key in ours.keys() & theirs if ours[key] != theirs[key]}
    assert not differing or name in DESCRIBED_OTHERWISE


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"])
def test_hybrids(tmp_path, monkeypatch, family):
    model = lowbit_llm.optimize_model(hybrid_model(family), "sym_int8")
    exported(model, Sample(family), tmp_path, monkeypatch)
