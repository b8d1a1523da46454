# ruff: noqa: E402
import gc
import os
import time
from pathlib import Path

import torch

# Read when Triton is imported, which transformers does.
os.environ.setdefault("TRITON_INTERPRET", str(int(not torch.cuda.is_available())))

import hypothesis
import pytest
import transformers
from tiny import SMOL, byte_tokenizer

import lowbit_llm
from lowbit_llm.generation.draft_length import DraftPrice
from lowbit_llm.kernels.library import supported_isas

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
transformers.logging.disable_progress_bar()


def pytest_addoption(parser):
    add = parser.addoption
    add("--run-builds", action="store_true", help="also with sanitizers, stand-ins and for Arm")
    add("--run-cross-builds", action="store_true", help="also for Windows and macOS, with ziglang")
    add("--brief", action="store_true", help="fewer seeds, smaller models, one sanitized build")
    add("--deadline", type=int, help="a Unix time; slow tests that could pass it are skipped")


def pytest_collection_modifyitems(config, items):
    """The slowest go first, so that workers end together. Before a deadline, the quickest do."""
    sign = 1 if config.getoption("--deadline") else -1
    items.sort(key=lambda item: sign * sum(mark.args[0] for mark in item.iter_markers("slow")))


def pytest_collection_finish():
    gc.freeze()  # or every full collection would scan all that has been imported


def pytest_sessionfinish():
    gc.unfreeze()


def pytest_runtest_setup(item):
    deadline, slow = item.config.getoption("--deadline"), item.get_closest_marker("slow")
    if deadline and slow and time.time() + slow.args[0] > deadline:
        pytest.skip(f"NOT RUN for lack of time: {item.name}")


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    os.environ["LOWBIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded_and_restored():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=supported_isas())
def isa(request, monkeypatch):
    monkeypatch.setenv("LOWBIT_ISA", request.param)
    return request.param


@pytest.fixture(scope="session")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared/data"
    if not folder.is_dir():
        pytest.skip("needs other people's test data in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def smol_folder(tmp_path_factory):
    """SmolLM2-135M-Instruct, saved in int4."""
    folder = tmp_path_factory.mktemp("smol")
    lowbit_llm.AutoModelForCausalLM.from_pretrained(SMOL, load_in_4bit=True).save_low_bit(folder)
    return folder


@pytest.fixture
def smol(smol_folder):
    return lowbit_llm.AutoModelForCausalLM.load_low_bit(smol_folder)


@pytest.fixture(scope="session")
def smol_tokenizer(smol_folder):
    return lowbit_llm.AutoTokenizer.from_pretrained(smol_folder)


@pytest.fixture
def cheap_drafts(monkeypatch):
    """Otherwise the clock would decide whether a test drafts at all."""
    monkeypatch.setattr(DraftPrice, "of", lambda self, streams: 0.01)
    monkeypatch.setattr(DraftPrice, "record", lambda *_: None)
