"""Exports through llama.cpp's converter, which pip fetches, for each architecture that we read."""

import pytest
import torch
from gguf_samples import SAMPLES, convert_folder, save_as_released, source_model
from test_gguf_architectures import logits_of, unpacked
from tiny import relative_error

import lowbit_llm
from lowbit_llm.exporting import llama_cpp
from lowbit_llm.loading.auto import auto_class_for


@pytest.mark.slow(3)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("source", ["folder", "file"])
@pytest.mark.parametrize("name", SAMPLES)
@torch.no_grad()
def test_an_export_computes_the_same(tmp_path, monkeypatch, name, source):
    sample, file = SAMPLES[name], unpacked(name, tmp_path)
    if source == "file":
        model, _ = lowbit_llm.AutoModelForCausalLM.from_gguf(file)
    else:
        save_as_released(sample, source_model(sample), folder := tmp_path / "original")
        model = auto_class_for(str(folder)).from_pretrained(folder, load_in_low_bit="sym_int8")
    # The converter knows only released tokenizers, so it must be told about the tiny one.
    monkeypatch.setattr(
        llama_cpp, "convert", lambda script, *rest: convert_folder(script.parent, sample, *rest)
    )
    lowbit_llm.export(model, tmp_path / "out.gguf", dtype="f32", tokenizer=sample.tokenizer())
    exported, _ = lowbit_llm.AutoModelForCausalLM.from_gguf(tmp_path / "out.gguf")
    ours, theirs = (logits_of(lowbit_llm.dequantize(each)) for each in (model, exported))
    assert relative_error(theirs, ours) < 1e-4
