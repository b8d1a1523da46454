"""A sample of benchmarks/architectures.py."""

import pytest
from architectures import outcome

from lowbit_llm.kernels import library

# Scaled embeddings, float routers, learned positions, recurrent layers, latent attention.
SAMPLE = ["gemma", "minicpm3", "qwen2_moe", "opt", "bloom", "mamba", "deepseek_v3", "falcon"]


@pytest.mark.parametrize("model_type", SAMPLE)
def test_converts_generates_saves_and_reloads(model_type):
    verdict, detail = outcome(model_type)
    assert verdict.startswith("matches"), detail


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "qwen3_moe"])
def test_the_check_catches_fused_layers_that_do_nothing(monkeypatch, model_type):
    monkeypatch.setattr(library._library(), "lowbit_run", lambda *arguments: 0)
    assert outcome(model_type)[0] == "WRONG"


def test_a_model_that_edits_its_weights_is_refused():
    verdict, detail = outcome("rwkv")
    assert verdict == "refused" and "cannot be changed in place" in detail
