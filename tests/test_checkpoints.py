import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import float_model, low_bit_model, random_ids, relative_error

import lowbit_llm
from lowbit_llm import AutoModelForCausalLM
from lowbit_llm.formats import FORMATS
from lowbit_llm.quantize import memory_check

IDS = random_ids(1, 20)
FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def folder(tmp_path):
    low_bit_model().save_low_bit(tmp_path / "模型 1")
    return tmp_path / "模型 1"


def logits_from(folder):
    return AutoModelForCausalLM.load_low_bit(folder)(IDS).logits


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("name", FORMATS)
def test_round_trip_in_shards_with_tokenizer_and_generation_config(tmp_path, name):
    model = low_bit_model(options={"low_bit": name}, tie_word_embeddings=True)
    model.generation_config.repetition_penalty = 1.25
    model.save_low_bit(tmp_path, max_shard_size="60KB")
    shards = list(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2 and not any("lm_head.weight" in load_file(shard) for shard in shards)
    assert lowbit_llm.AutoTokenizer.from_pretrained(tmp_path).chat_template
    for load in (
        AutoModelForCausalLM.load_low_bit,
        AutoModelForCausalLM.from_pretrained,
        transformers.AutoModelForCausalLM.from_pretrained,
    ):
        loaded = load(tmp_path)
        assert torch.equal(loaded(IDS).logits, model(IDS).logits)
        assert loaded.generation_config.repetition_penalty == 1.25


def test_version_1_opens_with_the_same_values():
    model = AutoModelForCausalLM.load_low_bit(FIXTURES / "checkpoint-v1")
    expected = load_file(FIXTURES / "checkpoint-v1-expected.safetensors")
    assert {weight.format for weight in lowbit_llm.explain(model).weights} >= {
        "int3", "int4", "int5", "int6", "sym_int4", "asym_int4", "nf4", "sym_int8",
    }  # fmt: skip
    for name, values in lowbit_llm.dequantize(model).state_dict().items():
        assert torch.equal(values[:3], expected[name]), name


def test_whoever_may_read_the_config_may_read_the_weights(folder):
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1


def test_loading_maps_the_file(folder):
    from lowbit_llm.kernels.memory import is_file_backed

    model = AutoModelForCausalLM.load_low_bit(folder)
    assert is_file_backed(model.lm_head.parsed().data)


@pytest.mark.slow(25)
def test_a_new_process_on_another_instruction_set_gives_the_same_bits(folder, tmp_path):
    program = (
        "import sys, torch, lowbit_llm;"
        "model = lowbit_llm.AutoModelForCausalLM.load_low_bit(sys.argv[1], optimize_model=False);"
        "torch.save(model(torch.arange(9)[None]).logits, sys.argv[2])"
    )
    command = [sys.executable, "-c", program, folder, tmp_path / "logits"]
    subprocess.run(command, check=True, env=os.environ | {"LOWBIT_ISA": "portable"})
    model = AutoModelForCausalLM.load_low_bit(folder, optimize_model=False)
    assert torch.equal(model(torch.arange(9)[None]).logits, torch.load(tmp_path / "logits"))


def test_saving_over_the_source_keeps_other_files_and_the_running_model(folder):
    (folder / "notes.txt").write_text("mine")
    model = AutoModelForCausalLM.load_low_bit(folder)
    expected = model(IDS).logits
    for size, single in (("60KB", False), ("1GB", True)):
        model.save_low_bit(folder, max_shard_size=size)
        assert (folder / "model.safetensors").exists() == single
        assert (folder / "model.safetensors.index.json").exists() != single
        assert torch.equal(model(IDS).logits, expected) and torch.equal(
            logits_from(folder), expected
        )
    assert (folder / "notes.txt").read_text() == "mine" and (folder / "tokenizer.json").exists()
    assert not list(folder.glob(".*")) and len(list(folder.glob("*.safetensors"))) == 1


def test_a_failed_write_leaves_the_earlier_save(folder):
    before, other = {path: path.read_bytes() for path in folder.iterdir()}, low_bit_model(seed=1)
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match="Could not save to .*模型 1.*disk space"):
            other.save_low_bit(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("moves", range(4))
def test_a_save_that_dies_after_its_commit_is_finished_by_the_next_load(folder, monkeypatch, moves):
    other, honest, done = low_bit_model("qwen3", seed=1), os.replace, []

    def dying(source, target):
        if ".lowbit-committed" in str(source):
            if len(done) == moves:
                raise KeyboardInterrupt
            done.append(target)
        honest(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", dying)
        other.save_low_bit(folder, max_shard_size="100KB")
    assert torch.equal(logits_from(folder), other(IDS).logits)


@pytest.mark.parametrize("low_bit", [False, True])
@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_truncated_file_is_named(tmp_path, low_bit, kept):
    (low_bit_model() if low_bit else float_model()).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(OSError, match="model.safetensors is truncated.*again"):
        AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True)


UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda tensors: tensors.pop(UP), f"{UP}.*missing"),
        (lambda tensors: tensors.pop("model.norm.weight"), "model.norm.weight.*missing"),
        (lambda tensors: tensors.update({UP: tensors[UP][:100].clone()}), f"{UP}.*cannot hold"),
        (lambda tensors: tensors.update({UP: tensors[UP].view(torch.uint8)}), UP),
        (lambda tensors: tensors[UP][0, :4].zero_(), f"{UP}.*header"),
        (lambda tensors: tensors[UP][0, 4].fill_(2), f"{UP}.*version 2; upgrade"),
        (lambda tensors: tensors[UP][0, 38].fill_(99), f"{UP}.*cannot hold"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(5)}), "model.norm.weight"),
    ],
)
def test_a_damaged_tensor_is_named(folder, edit, message):
    tensors = {
        name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()
    }
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=message):
        logits_from(folder)


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda config: config.update(intermediate_size=192), "mlp.*model needs|mlp.*is needed"),
        (lambda config: config.update(num_hidden_layers=3), "layers.2.*missing"),
        (lambda config: config.update(num_hidden_layers=1), "layers.1.*no place"),
        (
            lambda config: config["quantization_config"].update(version=2, new=1),
            "version 2.*Upgrade",
        ),
        (lambda config: config.pop("quantization_config"), "not written by save_low_bit"),
    ],
)
def test_a_config_that_does_not_fit(folder, edit, message):
    edit_config(folder, edit)
    with pytest.raises(ValueError, match=message):
        logits_from(folder)


def test_a_saved_model_is_not_converted_again(folder):
    with pytest.raises(ValueError, match="saved in int4, not nf4"):
        AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit="nf4")


def test_a_saved_model_loads_under_another_head(folder):
    body = lowbit_llm.AutoModel.load_low_bit(folder)
    assert torch.equal(body(IDS)[0], AutoModelForCausalLM.load_low_bit(folder).model(IDS)[0])
    classifier = lowbit_llm.AutoModelForSequenceClassification.load_low_bit(folder)
    assert [name for name, p in classifier.named_parameters() if p.requires_grad] == [
        "score.weight"
    ]


@pytest.mark.parametrize(
    "name", ["model.layers.1.mlp.up_proj.weight", "model.layers.0.input_layernorm.weight"]
)
def test_nan_in_a_float_checkpoint_is_named(tmp_path, tokenizer, name):
    model = float_model()
    model.get_parameter(name).data.view(-1)[7] = float("nan")
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{name} holds NaN"):
        AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True, tokenizer=tokenizer)


def test_too_large_a_model_is_refused_before_loading(tmp_path, folder, monkeypatch):
    float_model().save_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config.update(intermediate_size=2**34))
    with pytest.raises(MemoryError, match="GB of memory.*smaller model"):
        AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True)
    monkeypatch.setattr(memory_check, "available_bytes", lambda: 1000)
    with pytest.raises(MemoryError, match="模型 1"):
        logits_from(folder)


def test_custom_code_is_saved_and_its_forward_runs(tmp_path, tokenizer):
    source, saved = tmp_path / "source", tmp_path / "saved"
    float_model().save_pretrained(source)
    (source / "modeling_doubled.py").write_text(
        "import transformers\n"
        "class Doubled(transformers.LlamaForCausalLM):\n"
        "    def forward(self, input_ids=None, **kwargs):\n"
        "        output = super().forward(input_ids, **kwargs)\n"
        "        output.logits = -2 * output.logits\n"
        "        return output\n"
    )
    edit_config(
        source, lambda c: c.update(auto_map={"AutoModelForCausalLM": "modeling_doubled.Doubled"})
    )
    options = {"load_in_4bit": True, "trust_remote_code": True, "tokenizer": tokenizer}
    model = AutoModelForCausalLM.from_pretrained(source, **options)
    model.save_low_bit(saved)
    loaded = AutoModelForCausalLM.load_low_bit(saved, trust_remote_code=True)
    assert type(loaded).__name__ == "Doubled" and (saved / "modeling_doubled.py").exists()
    assert loaded.generate(IDS, max_new_tokens=1)[0, -1] == model(IDS).logits[0, -1].argmax()


@pytest.mark.parametrize(
    "family, fields",
    [
        ("olmo", {}),  # has no float parameter left
        # Its initializer writes to the loaded embedding; it multiplies what comes out of its cache.
        (
            "youtu",
            {
                "kv_lora_rank": 32,
                "qk_rope_head_dim": 32,
                "q_lora_rank": 32,
                "head_dim": ...,
                "num_key_value_heads": 4,
            },
        ),
    ],
)
def test_unusual_models_round_trip_and_generate(tmp_path, family, fields):
    model = low_bit_model(family, **fields)
    model.save_low_bit(tmp_path)
    loaded = AutoModelForCausalLM.load_low_bit(tmp_path)
    assert all(
        torch.equal(a, b) for a, b in zip(model.parameters(), loaded.parameters(), strict=True)
    )
    generated = loaded.generate(
        IDS, max_new_tokens=2, output_logits=True, return_dict_in_generate=True
    )
    assert relative_error(generated.logits[0], model(IDS).logits[:, -1]) < 0.05


def test_where_mapped_files_are_locked_a_model_leaves_them_before_saving(folder, monkeypatch):
    def replace(source, target, real=os.replace):
        assert str(target) not in Path("/proc/self/maps").read_text("utf-8")
        real(source, target)

    model = AutoModelForCausalLM.load_low_bit(folder)
    expected = model(IDS).logits
    monkeypatch.setattr("lowbit_llm.checkpoints.save._LOCKS_MAPPED_FILES", True)
    monkeypatch.setattr(os, "replace", replace)
    model.save_low_bit(folder)
    assert torch.equal(model(IDS).logits, expected) and torch.equal(logits_from(folder), expected)
