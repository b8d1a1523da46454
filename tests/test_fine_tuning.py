"""PEFT's recipes on a low-bit model, and the ways out for a fine-tune: merging and exporting."""

import copy

import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tiny import VOCABULARY, float_model, low_bit_model, random_ids, relative_error
from tiny_families import KINDS

import lowbit_llm
from lowbit_llm import AutoModelForCausalLM, cli

IDS = random_ids(1, 21)
NEW_IDS = torch.cat((IDS, torch.tensor([[VOCABULARY + 1, 5, VOCABULARY]])), dim=1)
RECIPES = {
    "head": {"modules_to_save": ["lm_head"]},
    "both ends": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "an mlp": {"modules_to_save": ["layers.1.mlp"]},
    "lora on the ends": {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
    "trainable tokens": {"trainable_token_indices": IDS[0, :3].unique().tolist()},
}


@torch.no_grad()
def logits(model, ids=IDS):
    return model.eval()(ids).logits


def trained(model, ids=IDS, **settings):
    config = peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj"]} | settings)
    model = peft.get_peft_model(model, config).train()
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 1e-2)
    for _ in range(3):
        model(ids, labels=ids).loss.backward()
        assert all(each.grad is not None for each in optimizer.param_groups[0]["params"])
        optimizer.step(), optimizer.zero_grad()
    return model


@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_trains_loads_anywhere_and_merges(recipe, tied, tmp_path):
    base = low_bit_model(tie_word_embeddings=tied)
    model = trained(copy.deepcopy(base), **RECIPES[recipe])
    expected = logits(model)
    assert relative_error(logits(base), expected) > 0.1
    model.save_pretrained(tmp_path / "adapter")
    for start in (copy.deepcopy(base), lowbit_llm.dequantize(base)):
        loaded = peft.PeftModel.from_pretrained(start, tmp_path / "adapter")
        assert relative_error(logits(loaded), expected) < 0.04
    base.load_adapter(tmp_path / "adapter")
    for index, adapted in enumerate((model, base)):
        merged = lowbit_llm.merge_adapter(adapted)
        merged.save_low_bit(tmp_path / str(index))
        assert relative_error(logits(merged), expected) < 0.05
        reloaded = AutoModelForCausalLM.load_low_bit(tmp_path / str(index))
        torch.testing.assert_close(logits(reloaded), logits(merged))


@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
@pytest.mark.parametrize("tied", [False, True])
def test_new_tokens_reach_an_export(tied, tmp_path, tokenizer):
    model = low_bit_model(tie_word_embeddings=tied)
    model.save_low_bit(tmp_path / "base")
    before = logits(model)
    model.resize_token_embeddings(VOCABULARY + 2)
    assert relative_error(logits(model)[..., :VOCABULARY], before) < 0.02
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied
    model = trained(model, NEW_IDS, trainable_token_indices=[VOCABULARY, VOCABULARY + 1])
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    words = "export", tmp_path / "base", tmp_path / "out", "--adapter", tmp_path / "adapter"
    assert cli.main(list(map(str, words))) == 0
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype="float32")
    assert relative_error(logits(stock, NEW_IDS), logits(model, NEW_IDS)) < 0.05


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_lora_on_experts_is_that_of_the_float_model(family, tmp_path):
    base = low_bit_model(family)
    experts = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    model = trained(
        copy.deepcopy(base), **experts if family == "gpt_oss" else {"target_modules": "all-linear"}
    )
    model.save_pretrained(tmp_path)
    assert any("experts" in name for name in load_file(tmp_path / "adapter_model.safetensors"))
    expected = logits(peft.PeftModel.from_pretrained(lowbit_llm.dequantize(base), tmp_path))

    def error(other):
        """The median, since a near tie in a router can go either way."""
        return ((logits(other) - expected).norm(dim=-1) / expected.norm(dim=-1)).median()

    assert error(model) < 0.04 < 0.15 < error(base)
    merged = lowbit_llm.merge_adapter(model)
    assert error(merged) < 0.05 and all(layer.fused for layer in lowbit_llm.explain(merged).layers)


@pytest.mark.parametrize("family", KINDS)
def test_an_export_is_laid_out_as_the_original(family, tmp_path):
    model = low_bit_model(family)
    float_model(family).save_pretrained(tmp_path / "original")
    lowbit_llm.export(model, tmp_path / "out", dtype="f32")
    ours, theirs = (
        {name: tensor.shape for name, tensor in load_file(folder / "model.safetensors").items()}
        for folder in (tmp_path / "out", tmp_path / "original")
    )
    assert ours == theirs and (tmp_path / "out/chat_template.jinja").exists()
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(logits(stock), logits(lowbit_llm.dequantize(model)))
    assert model.num_parameters() == stock.num_parameters()
    assert model.num_parameters(exclude_embeddings=True) == stock.num_parameters(False, True)


def test_export_leaves_the_model_and_all_files_alone(tmp_path, capsys):
    model = trained(low_bit_model())
    expected = logits(model)
    lowbit_llm.export(model, tmp_path / "out")
    assert torch.equal(logits(model), expected)
    (tmp_path / "file.gguf").write_text("mine")
    for output in ("out", "out/../out", "file.gguf", "."):
        assert cli.main(["export", str(tmp_path / "out"), str(tmp_path / output)]) == 1
        assert "replaces nothing" in capsys.readouterr().err
    # A float model is not rounded on its way.
    assert cli.main(["export", str(tmp_path / "out"), str(tmp_path / "again")]) == 0
    first, second = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "again"))
    assert all(torch.equal(first[name].bfloat16(), second[name]) for name in first)


def test_a_save_has_a_card_and_goes_to_the_hub(tmp_path, monkeypatch):
    model, calls = low_bit_model(), {}
    model.name_or_path = "owner/model"
    model.save_low_bit(tmp_path)
    card = huggingface_hub.ModelCard.load(tmp_path / "README.md")
    assert card.data.base_model == "owner/model" and "pip install" in card.text
    (tmp_path / "README.md").write_text("mine")
    model.save_low_bit(tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"

    class Hub:
        def __init__(self, token):
            calls["token"] = token

        def create_repo(self, repo_id, **options):
            calls.update(options)
            return type("Url", (), {"repo_id": f"me/{repo_id}"})

        def file_exists(self, *_, **__):
            return False

        def upload_folder(self, folder_path, **options):
            calls.update(options, logits=logits(AutoModelForCausalLM.load_low_bit(folder_path)))
            calls["tags"] = huggingface_hub.ModelCard.load(f"{folder_path}/README.md").data.tags

    monkeypatch.setattr("lowbit_llm.loading.pretrained.HfApi", Hub)
    model.push_to_hub("small", private=True, token="t", commit_message="First", tags=["chat"])
    assert torch.equal(calls["logits"], logits(model)) and calls["tags"] == ["lowbit_llm", "chat"]
    given = [calls[name] for name in ("repo_id", "private", "token", "commit_message")]
    assert given == ["me/small", True, "t", "First"]
