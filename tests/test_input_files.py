"""Ordinary files are read right, and an error names the true cause."""

import argparse
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from lowbit_llm import AutoModelForCausalLM, AutoTokenizer
from lowbit_llm.checkpoints import files
from lowbit_llm.quantize import texts
from lowbit_llm.quantize.texts import read_texts, to_windows

CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "你好"}]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).parent / "fixtures/checkpoint-v1", tmp_path / "model")


@pytest.mark.parametrize("load", [AutoModelForCausalLM.load_low_bit, AutoTokenizer.from_pretrained])
@pytest.mark.parametrize(
    "name, encoding, ending, message",
    [
        ("config.json", "utf-8-sig", "", "BOM"),
        ("generation_config.json", "utf-16", "", "BOM"),
        ("generation_config.json", "utf-8", ",", "not valid JSON.*line"),
        ("tokenizer.json", "utf-8-sig", "", "BOM"),
        ("chat_template.jinja", "utf-8-sig", "", "BOM"),
        ("chat_template.jinja", "cp1252", "é", "not UTF-8"),
    ],
)
def test_settings_that_would_be_misread(folder, load, name, encoding, ending, message):
    (folder / name).write_text((folder / name).read_text("utf-8") + ending, encoding)
    with pytest.raises(OSError, match=f"{name} .*{message}"):
        load(folder)


def test_a_model_from_the_hub_warns_since_its_files_are_not_the_users(folder, tmp_path):
    snapshot = tmp_path / "models--owner--name/snapshots" / ("0" * 40)
    shutil.copytree(folder, snapshot)
    (snapshot / "generation_config.json").write_text("{}", "utf-8-sig")
    where = {"cache_dir": tmp_path, "revision": snapshot.name, "local_files_only": True}
    with pytest.warns(UserWarning, match="generation_config.json .*BOM"):
        AutoModelForCausalLM.load_low_bit("owner/name", **where)


def test_a_missing_folder_or_config_is_called_that(folder):
    for load in (AutoModelForCausalLM.from_pretrained, AutoTokenizer.from_pretrained):
        for source in ("./absent", folder / "absent"):
            with pytest.raises(FileNotFoundError, match="no such folder or file: .*absent"):
                load(source)
    with pytest.raises(ValueError, match="has no config.json. Did you mean .*model"):
        AutoModelForCausalLM.load_low_bit(folder.parent)


@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError("unable to mmap 9 bytes: Cannot allocate memory (12)")]
)
def test_lack_of_memory_is_not_called_damage(folder, monkeypatch, error):
    def failing(*_, **__):
        raise error

    monkeypatch.setattr(files, "load_state_dict", failing)
    with pytest.raises(MemoryError, match="not enough memory .* to open .*model.safetensors"):
        AutoModelForCausalLM.load_low_bit(folder)


def test_other_files_that_are_not_damaged(tmp_path):
    (tmp_path / "a.safetensors").write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n")
    torch.save({"settings": argparse.Namespace()}, tmp_path / "b.bin")
    header = json.dumps({"x": {"dtype": "F3", "shape": [0], "data_offsets": [0, 0]}}).encode()
    (tmp_path / "c.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    causes = {"a.safetensors": "git lfs pull", "b.bin": "pickled", "c.safetensors": "is newer"}
    for name, cause in causes.items():
        with pytest.raises(OSError, match=cause):
            files.read_tensors([str(tmp_path / name)], "cpu")


@pytest.mark.parametrize(
    "values, expected",
    [
        ([CHAT], [CHAT]),
        ([{"messages": CHAT, "text": None}, {"messages": None, "text": "a"}], [CHAT, "a"]),
        ([[CHAT, {"messages": CHAT}, {"text": "a"}, "b"]], [CHAT, CHAT, "a", "b"]),
    ],
)
@pytest.mark.parametrize("indent, between", [(2, "\r\n\ufeff"), (None, " ")])
def test_json_in_any_layout(tmp_path, values, expected, indent, between):
    text = between.join(json.dumps(value, indent=indent) for value in values)
    (tmp_path / "a.json").write_bytes(text.encode("utf-8-sig"))
    assert list(read_texts(tmp_path / "a.json").values()) == expected


def test_an_error_in_indented_json_gives_its_line(tmp_path):
    (tmp_path / "a.json").write_text('[\n  "a",\n  "b"\n  "c"\n]')
    with pytest.raises(ValueError, match="is not JSON .*line 4"):
        read_texts(tmp_path / "a.json")


def test_a_pipe_a_folder_and_a_single_document(tmp_path):
    reader, writer = os.pipe()
    os.write(writer, b"piped\r\ntext")
    os.close(writer)
    assert list(read_texts(f"/dev/fd/{reader}").values()) == ["piped\ntext"]
    os.close(reader)
    assert list(read_texts({"messages": CHAT}).values()) == [CHAT]
    with pytest.raises(IsADirectoryError, match="is a folder"):
        read_texts(tmp_path)


def test_only_the_start_of_endless_or_huge_text_is_read(tokenizer, monkeypatch):
    monkeypatch.setattr(texts, "_MOST_DOCUMENTS", 50)
    assert len(read_texts(itertools.repeat("a"))) == 50
    honest, sizes = tokenizer.apply_chat_template, []

    def measuring(messages, **options):
        sizes.append(sum(len(message["content"]) for message in messages))
        return honest(messages, **options)

    monkeypatch.setattr(tokenizer, "apply_chat_template", measuring)
    for chat in (CHAT * 5000, [{"role": "user", "content": "ab" * 20_000}]):
        [window] = to_windows(read_texts([chat]), tokenizer, 64, 64)
        assert window.tolist() == honest(chat[:20], return_dict=True)["input_ids"][:64]
    assert max(sizes) <= 1 << 15
