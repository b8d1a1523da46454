"""A mixture that does not fit in memory runs from its file, and converts a layer at a time."""

import errno
import mmap
import os
import shutil
import sys
import weakref
from pathlib import Path

import psutil
import pytest
import torch
from tiny import byte_tokenizer, float_model, random_ids

from lowbit_llm import AutoModelForCausalLM
from lowbit_llm.checkpoints import save, spill
from lowbit_llm.cli import main
from lowbit_llm.formats import PackedWeight, packed
from lowbit_llm.kernels.memory import is_paged
from lowbit_llm.quantize import memory_check, quantizer

FIELDS = {"num_experts": 24, "moe_intermediate_size": 64, "num_hidden_layers": 4}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The float checkpoint, its conversion in memory, and that one's size."""
    original, saved = tmp_path_factory.mktemp("float"), tmp_path_factory.mktemp("saved")
    float_model("qwen3_moe", **FIELDS).save_pretrained(original)
    byte_tokenizer().save_pretrained(original)
    AutoModelForCausalLM.from_pretrained(original, load_in_4bit=True).save_low_bit(saved)
    return original, saved, (saved / "model.safetensors").stat().st_size


@pytest.fixture
def half_the_memory(folders, monkeypatch, tmp_path):
    monkeypatch.setattr(memory_check, "available_bytes", lambda: folders[2] // 2)
    monkeypatch.setattr(memory_check, "HF_HOME", str(tmp_path / "cache"))


def stacks_of(model):
    return [p for name, p in model.named_parameters() if ".experts." in name]


def same_weights(model, saved):
    expected = AutoModelForCausalLM.load_low_bit(saved, device_map={"": "disk"}).state_dict()
    return all(expected[name].equal(tensor) for name, tensor in model.state_dict().items())


def test_a_save_runs_from_its_file(folders, request, monkeypatch):
    ids = random_ids(1, 9)
    resident = AutoModelForCausalLM.load_low_bit(folders[1])
    assert not any(map(is_paged, resident.parameters()))
    request.getfixturevalue("half_the_memory")
    monkeypatch.setattr(quantizer, "cache_in_huge_pages", None)
    with pytest.warns(UserWarning, match="experts are read from the disk"):
        model = AutoModelForCausalLM.load_low_bit(folders[1])
    assert all(PackedWeight.of(stack).struct.is_paged for stack in stacks_of(model))
    assert torch.equal(model(ids).logits, resident(ids).logits)


def test_the_rest_of_a_mixture_must_fit(folders, monkeypatch):
    monkeypatch.setattr(memory_check, "available_bytes", lambda: folders[2] // 20)
    for folder in folders[:2]:
        with pytest.raises(MemoryError, match="GB of memory"):
            AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True)


@linux_only
@pytest.mark.filterwarnings("ignore:.*experts are read from the disk")
def test_only_the_chosen_experts_are_read(folders, half_the_memory, tmp_path):
    """A page fault alone would read their neighbours too."""
    file = Path(shutil.copytree(folders[1], tmp_path / "copy"), "model.safetensors")
    model, process = AutoModelForCausalLM.load_low_bit(file.parent), psutil.Process()
    experts = model.model.layers[1].mlp.experts
    experts(torch.ones(1, 136), torch.tensor([[0, 1]]), torch.ones(1, 2))
    with open(file, "rb") as opened:
        os.fsync(opened.fileno())
        for stack in stacks_of(model):
            spill.evict(stack)
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = process.io_counters().read_bytes
    experts(torch.ones(1, 136), torch.tensor([[7, 15]]), torch.ones(1, 2))
    read = process.io_counters().read_bytes - before
    if read == 0:
        pytest.skip("this file system keeps the file in memory")
    chosen = sum(stack.nbytes for stack in experts.parameters()) * 2 // 24
    assert read <= chosen + 12 * mmap.PAGESIZE


@pytest.fixture
def most_held(monkeypatch):
    """The most bytes of packed weights that were in ordinary memory at once."""
    alive, peak, allocate = weakref.WeakSet(), [0], packed.allocate_bytes

    def counting(count):
        data = allocate(count)
        alive.add(data.untyped_storage())
        peak[0] = max(peak[0], sum(storage.nbytes() for storage in alive))
        return data

    monkeypatch.setattr(packed, "allocate_bytes", counting)
    return lambda: peak[0]


def test_a_float_mixture_converts_a_weight_at_a_time(folders, half_the_memory, most_held, tmp_path):
    original, saved, size = folders
    with pytest.warns(UserWarning, match="experts are read from the disk"):
        model = AutoModelForCausalLM.from_pretrained(original, load_in_4bit=True)
    assert most_held() < size / 4 and all(map(is_paged, stacks_of(model)))
    assert same_weights(model, saved) and not list((tmp_path / "cache").iterdir())


def spilled_bytes_in_memory(folder):
    total, is_ours = 0, False
    for line in Path("/proc/self/smaps").read_text(errors="replace").splitlines():
        first, *rest = line.split()
        is_ours = is_ours if first.endswith(":") else f"{folder}/" in line and "(deleted)" in line
        total += 1024 * int(rest[0]) if is_ours and first == "Rss:" else 0
    return total


@linux_only
def test_the_command_writes_shard_by_shard(folders, most_held, monkeypatch, tmp_path):
    (original, saved, size), resident = folders, []
    write = sys.modules["transformers.modeling_utils"].safe_save_file

    def measuring(*arguments, **options):
        write(*arguments, **options)
        resident.append(spilled_bytes_in_memory(tmp_path))

    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", measuring)
    monkeypatch.setattr(save, "_LEAST_SHARD_BYTES", 0)
    main(["convert", str(original), str(tmp_path / "out")])
    assert len(resident) >= 4 and 0 < max(resident) < size / 2 and most_held() < size / 4
    assert same_weights(AutoModelForCausalLM.load_low_bit(tmp_path / "out"), saved)


def test_a_budgets_trial_conversion_is_spilled_too(folders, most_held, tmp_path):
    original, _, size = folders
    options = {"load_in_4bit": True, "memory_budget": size * 5 // 4, "offload_folder": tmp_path}
    model = AutoModelForCausalLM.from_pretrained(original, **options)
    assert most_held() < size / 3 and model.get_memory_footprint() > size


def test_a_disk_without_room(folders, request, monkeypatch, tmp_path):
    def convert():
        options = {"load_in_4bit": True, "offload_folder": tmp_path}
        return AutoModelForCausalLM.from_pretrained(folders[0], **options)

    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    usage = shutil.disk_usage(tmp_path)
    with monkeypatch.context() as full:
        full.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
        assert not spill.spilled_parameters(convert())
        request.getfixturevalue("half_the_memory")
        with pytest.raises(MemoryError, match="GB of disk in .*offload_folder"):
            convert()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="Could not keep.*No space.*offload_folder"):
        convert()
