"""A sample of benchmarks/architectures.py, and every fused family."""

import pytest
from architectures import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, outcome

from lowbit_llm.models import family_names

# Scaled embeddings, float routers, learned positions, recurrent layers, latent attention.
OTHERS = ["gemma", "minicpm3", "qwen2_moe", "opt", "bloom", "mamba", "deepseek_v3", "falcon"]
FUSED = [name for name in family_names() if name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]


@pytest.mark.parametrize("model_type", [name for name in FUSED + OTHERS if name != "chatglm"])
def test_converts_generates_saves_and_reloads(model_type):
    verdict, detail = outcome(model_type)
    assert verdict.startswith("matches"), detail


def test_a_model_that_edits_its_weights_is_refused():
    verdict, detail = outcome("rwkv")
    assert verdict == "refused" and "cannot be changed in place" in detail
