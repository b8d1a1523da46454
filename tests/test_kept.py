"""Conversions that are kept on disk, `list` and `rm`, and the names that commands take."""

import io
import os
import shutil
import threading
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from tiny import byte_tokenizer, float_model, random_ids

from lowbit_llm import AutoModelForCausalLM, cli
from lowbit_llm.checkpoints.kept import stored_entries
from lowbit_llm.cli.sources import resolve
from lowbit_llm.loading import keeping
from lowbit_llm.quantize import quantizer

IDS = random_ids(1, 9)


@pytest.fixture
def source(tmp_path, monkeypatch, tokenizer):
    monkeypatch.setenv("LOWBIT_CACHE", str(tmp_path / "cache"))
    float_model().save_pretrained(tmp_path / "float")
    tokenizer.save_pretrained(tmp_path / "float")
    return tmp_path / "float"


@pytest.fixture
def conversions(monkeypatch):
    done, convert = [], quantizer.convert_model
    monkeypatch.setattr(quantizer, "convert_model", lambda *a: done.append(1) or convert(*a))
    return done


def logits(source, **options):
    options = {"load_in_4bit": True, "keep_converted": True} | options
    model = AutoModelForCausalLM.from_pretrained(source, **options)
    assert model.name_or_path == str(source)
    return model(IDS).logits


def test_a_model_is_converted_once_for_each_revision_and_setting(source, conversions):
    first = logits(source)
    assert torch.equal(logits(source), first) and len(conversions) == 1
    assert not torch.equal(logits(source, kv_cache="int8"), first) and len(conversions) == 1
    assert not torch.equal(logits(source, layer_formats={"mlp": "int3"}), first)
    assert len(conversions) == len(stored_entries()) == 2
    float_model(seed=1).save_pretrained(source)
    assert torch.equal(logits(source), logits(source, keep_converted=False))
    assert len(stored_entries()) == 2  # the old revision's has gone


def test_a_hub_name_follows_its_commit_and_works_without_a_connection(source, monkeypatch):
    commits, options = ["a" * 40, "b" * 40], {"load_in_low_bit": "int4"}
    answer = lambda *_, **__: SimpleNamespace(commit_hash=commits.pop(0))  # noqa: E731
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", answer)
    first, second = (keeping.entry_for("owner/model", "AutoModel", options) for _ in range(2))
    assert first.folder != second.folder
    first.folder.parent.mkdir(parents=True)
    with first.writing() as folder:
        (folder / "config.json").touch()
    assert keeping.entry_for("owner/model", "AutoModel", options) == first


@pytest.mark.slow(20)
def test_a_second_start_by_hub_name_makes_one_request(source, monkeypatch):
    command = ["generate", "HuggingFaceTB/SmolLM2-135M-Instruct", "Hi", "--max-new-tokens", "1"]
    monkeypatch.setattr("sys.stdin", io.StringIO())
    assert cli.main(command) == 0
    requests, hooks = [], huggingface_hub.get_session().event_hooks
    monkeypatch.setitem(hooks, "request", [*hooks["request"], requests.append])
    assert cli.main(command) == 0
    # A redirect repeats the file's name.
    assert {each.url.path.rpartition("/")[2] for each in requests} == {"config.json"}
    assert sum("/main/" in each.url.path for each in requests) == 1


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "lowbit_kept.json"])
def test_a_damaged_entry_costs_a_conversion(source, conversions, name):
    first = logits(source)
    with (stored_entries()[0].folder / name).open("r+b") as file:
        file.write(b"\xff" * 9)
    with pytest.warns(UserWarning, match="is damaged"):
        assert torch.equal(logits(source), first)
    assert torch.equal(logits(source), first) and len(conversions) == 2


def test_a_full_disk_costs_only_the_keeping(source, monkeypatch):
    def fail(*_, **__):
        raise OSError(28, "No space left on device")

    expected = logits(source, keep_converted=False)
    monkeypatch.setattr("lowbit_llm.checkpoints.save.save_preprocessors", fail)
    with pytest.warns(UserWarning, match="could not be kept.*No space"):
        assert torch.equal(logits(source), expected)
    assert not os.listdir(source.parent / "cache/models")
    monkeypatch.setenv("LOWBIT_CACHE", str(source / "config.json"))
    with pytest.warns(UserWarning, match="could not be kept"):
        assert torch.equal(logits(source), expected)


def test_a_second_conversion_waits_for_the_first(source, conversions, monkeypatch):
    results, keep = [], keeping._keep
    second = threading.Thread(target=lambda: results.append(logits(source)))
    monkeypatch.setattr(keeping, "_keep", lambda *a: second.start() or second.join(0.3) or keep(*a))
    first = logits(source)
    second.join()
    assert torch.equal(results[0], first) and len(conversions) == 1


def test_list_and_rm(source, capsys, conversions):
    for flags in ([], [], ["--format", "int3"], ["--format", "int6", "--no-cache"]):
        assert cli.main(["info", str(source), *flags]) == 0
    int3, int4 = stored_entries()
    (int4.folder / "notes.txt").write_text("mine")
    capsys.readouterr(), cli.main(["list"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[:3] for row in rows] == [
        [str(source), int3.entry.id, "int3"],
        [str(source), int4.entry.id, "int4"],
    ]
    assert len(conversions) == 3 and cli.main(["rm", "another"]) == cli.main(["rm"]) == 1
    assert cli.main(["rm", int3.entry.id]) == 0 and stored_entries() == [int4]
    assert cli.main(["rm", str(source)]) == 0 and not int3.folder.exists()
    assert os.listdir(int4.folder) == ["notes.txt"] and (source / "model.safetensors").exists()


def test_another_tokenizer(source, tmp_path, capsys):
    command = ["generate", str(source), "hi", "--max-new-tokens", "1"]
    byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
    for file in source.glob("[tc][oh][ka]*"):
        file.unlink()
    with pytest.warns(UserWarning, match="No tokenizer"):
        assert cli.main(command) == 1 and "--tokenizer" in capsys.readouterr().err
    for _ in range(2):
        assert cli.main([*command, "--tokenizer", str(tmp_path / "tokenizer")]) == 0


def test_gguf_files_are_found_by_their_type(tmp_path, monkeypatch):
    files = ["m-Q4_K_M.gguf", "m-IQ4_XS.gguf", "m-UD-Q4_K_M.gguf", "mmproj-Q8_0.gguf", "README.md"]
    files += [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (2, 1)]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: files)
    assert resolve("a/b:q4_k_m") == resolve("hf.co/a/b:Q4_K_M") == "a/b/m-Q4_K_M.gguf"
    assert resolve("a/b:Q8_0") == "a/b/Q8_0/m-Q8_0-00001-of-00002.gguf"
    with pytest.raises(FileNotFoundError, match="It has: .*m-IQ4_XS.gguf"):
        resolve("a/b:Q4_XS")
    for name in ("m-Q4_K_M.gguf", "mmproj-Q8_0.gguf", "config.json"):
        (tmp_path / name).touch()
    assert resolve(str(tmp_path)) == str(tmp_path / files[0])
    shutil.copy(tmp_path / files[0], tmp_path / files[1])
    assert resolve(f"{tmp_path}:IQ4_XS") == str(tmp_path / files[1])
    with pytest.raises(ValueError, match="several GGUF files"):
        resolve(str(tmp_path))
