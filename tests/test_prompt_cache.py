"""The prompt cache on disk. A new scheduler on the same folder stands for a restart."""

import copy
import shutil
import stat
import sys
import threading
from pathlib import Path

import peft
import pytest
import torch
from hosted import hosted
from tiny import low_bit_model, random_ids, relative_error
from tiny_families import KINDS

from lowbit_llm.batching import cache_pool, prompt_files
from lowbit_llm.batching.job import Job, Listener, plan_reply
from lowbit_llm.batching.prompt_files import PromptFiles
from lowbit_llm.batching.scheduler import Scheduler
from lowbit_llm.replies.fingerprint import Fingerprint

END = 258
FIXTURE = Path(__file__).parent / "fixtures/prompt-cache-1"


def text(length, seed=0):
    return random_ids(length, seed=seed).tolist()


SYSTEM = [*text(540), END]
PROMPT = [*SYSTEM, *text(90, 1), END, 7, 8]


class Logits(Listener):
    def __init__(self):
        self.rows = []

    def on_token(self, job, logits):
        self.rows.append(logits.clone())


class Server:
    def __init__(self, model, folder=None, limit=10**9):
        self.model, self.files = model, folder and PromptFiles(folder, limit)
        self.scheduler = Scheduler(model, 4, 10**9, 48, self.files)

    def submit(self, prompt):
        options = {"max_new_tokens": 3, "do_sample": False, "lookahead": 0}
        decoding = plan_reply(self.model, prompt, options, [END], 10_000)
        self.scheduler.submit(job := Job(prompt, decoding, 0, Logits(), lambda ids: ""))
        return job

    def finish(self, job):
        """The tokens that were cached, and the logits."""
        while not job.has_ended:
            self.scheduler.step()
        assert job.error is None
        return job.completion.cached_tokens, torch.stack(job.listener.rows)

    def ask(self, prompt):
        result = self.finish(self.submit(prompt))
        if self.files:
            self.files.finish_writing()
        return result


def files_in(folder, kind="p*"):
    return sorted(folder.glob(f"prompts/*.{kind}"))


def size_of(folder):
    return sum(file.stat().st_size for file in files_in(folder))


@pytest.fixture(scope="module")
def model():
    return low_bit_model()


@pytest.mark.parametrize(
    "kind, options",
    [*((kind, None) for kind in KINDS), ("llama", {"kv_cache": "int8"}), ("apertus", None)],
)
def test_a_restart_gives_the_same_bits_from_the_files(tmp_path, kind, options):
    model, other = low_bit_model(kind, options=options), [*SYSTEM, *text(3, 9)]
    before = Server(model, tmp_path)
    expected = [before.ask(prompt)[1] for prompt in (PROMPT, other)]
    for prompt, logits, least in zip((PROMPT, other), expected, (618, 541), strict=True):
        cached, actual = Server(model, tmp_path).ask(prompt)
        assert cached >= least
        assert actual.equal(logits) if kind != "apertus" else relative_error(actual, logits) < 0.05


def test_a_turn_writes_only_what_it_adds_and_a_prefix_reads_only_its_own(model, tmp_path):
    server = Server(model, tmp_path)
    server.ask(PROMPT)
    first = {file: file.stat().st_ino for file in files_in(tmp_path, "pages")}
    server.ask(longer := PROMPT + text(200, 2))
    assert len(first) == 2 and all(file.stat().st_ino == first[file] for file in first)
    [last] = set(files_in(tmp_path, "pages")) - set(first)
    Server(model, tmp_path).ask(longer)
    assert len(files_in(tmp_path)) <= 5
    last.write_bytes(b"never read")
    assert Server(model, tmp_path).ask([*PROMPT[:300], END, 0])[0] == 300


def test_no_other_model_or_adapter_gets_the_files(model, tmp_path):
    Server(model, tmp_path).ask(PROMPT)
    adapted = copy.deepcopy(model)
    adapted.add_adapter(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    for other in (low_bit_model(seed=1), adapted.eval()):
        assert Server(other, tmp_path).ask(PROMPT)[0] == 0
    assert Server(model, tmp_path).ask(PROMPT)[0] == len(PROMPT) - 1


def flip(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


@pytest.mark.parametrize("kind", ["prompt", "pages"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: flip(data, len(data) - 9),
        lambda data: flip(data, data.index(b"version") + 11),
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        None,
    ],
    ids=["tensor", "version", "cut", "empty", "gone"],
)
def test_a_damaged_file_is_dropped_and_written_anew(model, tmp_path, caplog, kind, damage):
    _, expected = Server(model, tmp_path).ask(SYSTEM)
    file = files_in(tmp_path, kind)[0]
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    cached, logits = Server(model, tmp_path).ask(SYSTEM)
    assert cached == 0 and logits.equal(expected) and ("damaged" in caplog.text) == bool(damage)
    assert Server(model, tmp_path).ask(SYSTEM)[0] == len(SYSTEM) - 1


def test_the_least_recently_used_prompt_goes_at_the_limit(model, tmp_path, caplog):
    a, b, c = (text(300, seed) for seed in range(3))
    Server(model, tmp_path).ask(a)
    limit = int(2.1 * size_of(tmp_path))
    (others := tmp_path / "prompts/notes.txt").write_text("mine")
    for prompt in (b, a, c, text(900, 4)):
        Server(model, tmp_path, limit).ask(prompt)
        assert size_of(tmp_path) <= limit
    assert "size limit" in caplog.text
    assert [Server(model, tmp_path).ask(each)[0] for each in (a, c, b)] == [299, 299, 0]
    PromptFiles(tmp_path, 1)
    assert not files_in(tmp_path) and others.exists()


def test_replies_wait_neither_for_a_write_nor_for_anothers_read(model, tmp_path, monkeypatch):
    disk = threading.Event()
    for name in ("save_file", "checksum_of"):
        real = getattr(prompt_files, name)
        monkeypatch.setattr(prompt_files, name, lambda *a, real=real: disk.wait(60) and real(*a))
    server = Server(model, tmp_path)
    for prompt in (SYSTEM, [1, 2]):
        server.finish(server.submit(prompt))
    assert not files_in(tmp_path)
    disk.set()
    server.files.finish_writing()

    disk.clear()
    server = Server(model, tmp_path)
    waiting = [server.submit(SYSTEM) for _ in range(3)]
    server.finish(server.submit([1, 2]))
    assert server.scheduler.waiting == 3
    disk.set()
    assert [server.finish(job)[0] for job in waiting] == [len(SYSTEM) - 1] * 3


def test_two_servers_a_killed_one_and_a_full_disk(model, tmp_path, monkeypatch, caplog):
    one, two = Server(model, tmp_path), Server(model, tmp_path)
    (left := tmp_path / "prompts/writing").mkdir()
    (left / "half").write_bytes(b"of a file")
    for server in (one, two):
        server.finish(server.submit(SYSTEM))
    one.ask(prompt := text(300, 5))
    assert two.ask(prompt)[0] == 299 and not left.exists() and not caplog.text

    def full(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    before = files_in(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(prompt_files, "save_file", full)
        one.ask(text(300, 6))
    assert "No space" in caplog.text and files_in(tmp_path) == before and not left.exists()
    shutil.rmtree(tmp_path / "prompts")
    one.ask(prompt := text(300, 7))
    assert two.ask(prompt)[0] == 299


def test_the_flag_and_privacy(model, tmp_path):
    model.save_low_bit(tmp_path / "model")
    (tmp_path / "cache/prompts").mkdir(0o755, parents=True)
    usages = []
    for _ in range(2):
        with hosted(tmp_path / "model", "--prompt-cache", tmp_path / "cache") as (http, _):
            reply = http.post("/v1/completions", json={"prompt": SYSTEM, "max_tokens": 2}).json()
            usages.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert usages == [0, len(SYSTEM) - 1]
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "cache").rglob("*")}
    assert modes == {0o600, 0o700} or sys.platform == "win32"


def fixture_server(folder, patch):
    """A real fingerprint changes with every build of the library."""
    patch.setattr(cache_pool, "fingerprint", lambda model: Fingerprint("w", "a", "k"))
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    layers = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
    return Server(low_bit_model("lfm2", options={"low_bit": "sym_int8"}, **sizes, **layers), folder)


def test_version_1_opens(tmp_path, monkeypatch):
    prompt = [7 * place % 251 for place in range(280)]
    shutil.copytree(FIXTURE, tmp_path / "prompts")
    cached, logits = fixture_server(tmp_path, monkeypatch).ask(prompt)
    assert cached == 264
    assert relative_error(logits[0], fixture_server(None, monkeypatch).ask(prompt)[1][0]) < 0.02
