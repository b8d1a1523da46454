"""A save destroys no model, loads again, and holds one model's files only."""

import errno
import os
import shutil
import warnings

import peft
import pytest
import torch
import transformers
from tiny import TEMPLATE, float_model, low_bit_model, random_ids, tokenizer_with
from torch import nn

import lowbit_llm
from lowbit_llm import AutoModelForCausalLM, AutoTokenizer, cli
from lowbit_llm.checkpoints.atomic import finish_interrupted_save
from lowbit_llm.nn.packed_module import is_low_bit
from lowbit_llm.quantize.weight import Weight

pytestmark = pytest.mark.filterwarnings("ignore:No tokenizer was found")

IDS = random_ids(1, 9)
load = AutoModelForCausalLM.load_low_bit


@pytest.fixture(scope="module")
def model():
    return low_bit_model()


@pytest.fixture
def saved(model, tmp_path):
    model.save_low_bit(tmp_path / "saved")
    return tmp_path / "saved"


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text("{}")


def same_logits(one, other):
    with torch.no_grad():
        return torch.equal(one(IDS).logits, other(IDS).logits)


def lora():
    return peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)


def test_a_float_model_is_not_replaced_by_any_spelling(model, tmp_path, capsys, monkeypatch):
    source = tmp_path / "float"
    float_model().save_pretrained(source, max_shard_size="300KB")
    (tmp_path / "link").symlink_to(source)
    before = contents(source)
    monkeypatch.chdir(source)
    monkeypatch.setattr(
        "lowbit_llm.cli.convert.load_model", lambda _: pytest.fail("converted in vain")
    )
    for spelling in (source, ".", "../link"):
        assert cli.main(["convert", str(source), str(spelling)]) == 1
        assert "would destroy it" in capsys.readouterr().err
        with pytest.raises(ValueError, match="would destroy it"):
            model.save_pretrained(spelling)
    assert contents(source) == before


@pytest.mark.parametrize(
    "folder, names, message",
    [
        ("bigdl", ["pytorch_model.bin"], "would destroy it"),
        ("gptq", ["gptq_model-4bit-128g.safetensors"], "would destroy it"),
        ("project", ["config.json"], "not a model's config"),
        ("lora", ["adapter_config.json", "adapter_model.safetensors"], "holds an adapter"),
        ("models--a--b/snapshots/0123", ["README.md"], "hub's cache"),
        ("out.GGUF", [], "saves a folder of safetensors"),
    ],
)
def test_places_that_are_refused(model, tmp_path, folder, names, message):
    plant(tmp_path / folder, *names)
    with pytest.raises(ValueError, match=message):
        model.save_low_bit(tmp_path / folder)
    assert contents(tmp_path) == {f"{folder}/{name}": b"{}" for name in names}


def test_the_earlier_models_files_go_and_the_users_stay(saved, tmp_path):
    stale = [
        "additional_chat_templates/tool_use.jinja",
        "special_tokens_map.json",
        "tokenizer.model",
        "preprocessor_config.json",
        "mtp/joint.safetensors",
        "mtp/config.json",
    ]
    own = ["notes.txt", "train.py", "model.gguf", "mtp/notes.txt", "other/model.safetensors"]
    plant(saved, *stale, *own)
    base = lowbit_llm.optimize_model(float_model(seed=1), "nf4", tokenizer=tokenizer_with(None))
    with pytest.warns(UserWarning, match="has no processor"):
        base.save_low_bit(saved)
    base.save_low_bit(tmp_path / "clean")
    assert contents(saved) == contents(tmp_path / "clean") | dict.fromkeys(own, b"{}")


def test_a_tokenizer_that_the_user_saved_stays_with_its_own_model_only(tmp_path, tokenizer):
    first, second = (lowbit_llm.optimize_model(float_model(seed=n), "nf4") for n in (1, 2))
    tokenizer.save_pretrained(tmp_path)
    for _ in range(2):
        first.save_low_bit(tmp_path)
        assert AutoTokenizer.from_pretrained(tmp_path).chat_template == TEMPLATE
    with pytest.warns(UserWarning, match="has no tokenizer"):
        second.save_low_bit(tmp_path)
    own = {"README.md", "config.json", "generation_config.json", "model.safetensors"}
    assert set(contents(tmp_path)) == own


def test_nothing_outside_the_folder_is_removed(model, saved, tmp_path):
    plant(tmp_path / "other", "joint.safetensors")
    (saved / "mtp").symlink_to(tmp_path / "other")
    (saved / ".lowbit-committed").mkdir()
    (saved / ".lowbit-committed/.obsolete").write_text("../other/joint.safetensors")
    finish_interrupted_save(saved)
    model.save_low_bit(saved)
    assert contents(tmp_path / "other") and not (saved / "mtp").exists()


def test_variants_of_one_model_share_a_folder_and_another_model_is_refused(model, saved):
    lowbit_llm.optimize_model(float_model(), "nf4").save_low_bit(saved, variant="nf4")
    with pytest.raises(ValueError, match="variant of another model"):
        low_bit_model(num_hidden_layers=1).save_low_bit(saved)
    assert same_logits(load(saved), model) and (saved / "tokenizer.json").exists()


@pytest.mark.parametrize("fate", ["deleted", "replaced"])
def test_the_tokenizer_outlives_its_folder(model, saved, tmp_path, fate):
    loaded = load(saved)
    if fate == "deleted":
        shutil.rmtree(saved)
    else:
        load(saved, tokenizer=tokenizer_with("another")).save_low_bit(saved)
    loaded.save_low_bit(tmp_path / "again")
    assert AutoTokenizer.from_pretrained(tmp_path / "again").chat_template == TEMPLATE
    assert same_logits(load(tmp_path / "again"), model)


def test_a_source_that_was_gone_before_the_conversion_is_reported(tmp_path):
    model = float_model()
    model.name_or_path = str(tmp_path / "gone")
    with pytest.warns(UserWarning, match="without its tokenizer: .*gone is gone"):
        lowbit_llm.optimize_model(model, "nf4").save_low_bit(tmp_path)


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda model: model.model.layers.pop(1), "it has no model.layers.1"),
        (
            lambda model: setattr(model, "lm_head", nn.Sequential(model.lm_head)),
            "no lm_head.weight",
        ),
        (lambda model: setattr(model.config, "vocab_size", 300), "embed_tokens.weight has shape"),
        (lambda model: setattr(model.config, "num_hidden_layers", 1), "no place for"),
    ],
)
def test_a_model_that_its_config_no_longer_describes_is_refused(saved, edit, message):
    edited, before = load(saved), contents(saved)
    edit(edited)
    with pytest.raises(ValueError, match=message):
        edited.save_low_bit(saved)
    assert contents(saved) == before


def test_a_peft_model_is_refused_until_it_is_merged(saved):
    adapted, before = peft.get_peft_model(load(saved), lora()), contents(saved)
    with pytest.raises(ValueError, match="merge_adapter"):
        adapted.save_low_bit(saved)
    assert contents(saved) == before
    merged = lowbit_llm.merge_adapter(adapted)
    merged.save_low_bit(saved)
    assert same_logits(load(saved), merged)


def test_a_loaded_adapter_is_saved_alone_or_with_its_model(model, saved, tmp_path):
    adapted = load(saved)
    adapted.add_adapter(lora())
    adapted.save_low_bit(tmp_path / "both")
    assert same_logits(load(tmp_path / "both"), adapted) and not same_logits(model, adapted)
    adapted.save_pretrained(tmp_path / "alone")
    assert not (tmp_path / "alone/model.safetensors").exists()
    model.save_low_bit(tmp_path / "another")
    with pytest.raises(ValueError, match="holds another model"):
        adapted.save_pretrained(tmp_path / "another")


def test_compiled_layers_are_saved_under_their_own_names(model, saved):
    loaded = load(saved)
    compiled = loaded.model.layers[1] = torch.compile(loaded.model.layers[1], backend="eager")
    loaded.save_low_bit(saved)
    assert same_logits(load(saved), model) and loaded.model.layers[1] is compiled


@pytest.mark.parametrize("wrap", [lambda m: torch.compile(m, backend="eager"), nn.Sequential])
def test_a_model_that_was_converted_inside_a_wrapper_saves_whole(model, tmp_path, tokenizer, wrap):
    inner = float_model()
    wrapper = wrap(inner)
    assert lowbit_llm.optimize_model(wrapper, "nf4", tokenizer=tokenizer) is wrapper
    inner.save_pretrained(tmp_path)
    assert same_logits(load(tmp_path), inner)


def test_converting_a_peft_model_leaves_its_adapter_unrounded(tmp_path):
    adapted = lowbit_llm.optimize_model(peft.get_peft_model(float_model(), lora()), "nf4")
    adapted.save_pretrained(tmp_path)
    base = lowbit_llm.optimize_model(float_model(), "nf4")
    assert same_logits(peft.PeftModel.from_pretrained(base, tmp_path), adapted)


@pytest.mark.parametrize("packed", [5, None])
def test_a_conversion_that_fails_leaves_the_float_model(tokenizer, monkeypatch, packed):
    model, expected = (float_model().bfloat16() for _ in range(2))
    honest, done = Weight.install, []

    def install(weight, values):
        if len(done) == packed:
            raise KeyboardInterrupt
        done.append(honest(weight, values))

    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, ValueError)):
        patch.setattr(Weight, "install", install)
        lowbit_llm.optimize_model(model, "int4", "require", ["1.mlp"], tokenizer=tokenizer)
    assert not is_low_bit(model) and type(model) is transformers.LlamaForCausalLM
    assert model.config.to_dict() == expected.config.to_dict() and same_logits(model, expected)
    assert all(parameter.requires_grad for parameter in model.parameters())
    converted = [lowbit_llm.optimize_model(m, tokenizer=tokenizer) for m in (model, expected)]
    assert same_logits(*converted)


def test_a_folder_that_cannot_be_written_is_not_called_full(model, tmp_path, monkeypatch):
    def denied(**_):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    monkeypatch.setattr("tempfile.mkdtemp", denied)
    with pytest.raises(OSError, match=r"Permission denied\. Choose a folder that you can write to"):
        model.save_low_bit(tmp_path)


def test_arguments_that_have_no_effect_are_named(model, saved, tokenizer):
    with pytest.warns(UserWarning, match="ignores state_dict, tokenizer"):
        model.save_low_bit(saved, tokenizer=tokenizer, state_dict={})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.save_pretrained(saved, state_dict=model.state_dict())
    for name, value in {"kv_cache": "int8", "tokenizer": tokenizer}.items():
        with pytest.warns(UserWarning, match=f"{name} is ignored"):
            lowbit_llm.optimize_model(nn.Linear(64, 64), "nf4", **{name: value})
    with pytest.warns(UserWarning, match="max_memory is ignored"):
        load(saved, max_memory={"cpu": "1GB"})
