import io
import json

import pytest
from tiny import SMOL, float_model

from lowbit_llm import cli
from lowbit_llm.cli.terminal import printable
from lowbit_llm.kernels.library import active_isa


@pytest.fixture
def run(capsys, monkeypatch):
    def run_command(*arguments, typed="", status=0):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        assert cli.main(list(map(str, arguments))) == status
        return capsys.readouterr()

    return run_command


def test_generate(run, smol_folder):
    assert (
        "Paris"
        in run(
            "generate", smol_folder, "What is the capital of France?", "--max-new-tokens", 12
        ).out
    )
    assert (
        run("generate", smol_folder, "1, 2, 3, 4,", "--raw", "--max-new-tokens", 5).out == " 5, 6\n"
    )
    sampled = (
        "generate",
        smol_folder,
        "A story",
        "--temperature",
        1.5,
        "--max-new-tokens",
        9,
        "--seed",
    )
    assert run(*sampled, 1).out == run(*sampled, 1).out != run(*sampled, 2).out


def test_convert_info_and_bench(run, tmp_path, tokenizer):
    float_model().save_pretrained(tmp_path / "float")
    tokenizer.save_pretrained(tmp_path / "float")
    run(
        "convert",
        tmp_path / "float",
        tmp_path / "saved",
        "--format",
        "nf4",
        "--keep-float",
        "1.mlp.up",
    )
    report = run("info", tmp_path / "saved").out
    assert active_isa() in report and "layers.0: fused" in report and "0.mlp.up_proj: nf4" in report
    assert "layers.1: own forward: its mlp.up_proj is not low-bit" in report
    figures = json.loads(
        run("bench", tmp_path / "saved", "--prompt-tokens", 8, "--new-tokens", 3, "--json").out
    )
    assert figures["prefill"] > 0 and figures["decode"] > 0


def test_chat_commands_and_resuming(run, smol_folder, tmp_path):
    command = "chat", smol_folder, "--max-new-tokens", 16
    typed = "你好\n/undo\nMy favourite number is 417.\n/retry\n"
    typed += f"/nonsense\n/save {tmp_path}/a chat\n/quit\nunread\n"
    first = run(*command, typed=typed)
    assert (
        "removed: 你好" in first.err
        and "/retry, /undo" in first.err
        and first.err.count("reused") == 3
    )
    resumed = run(*command, "--resume", tmp_path / "a chat", typed="What is my favourite number?")
    assert "417" in resumed.out and "(0 reused" not in resumed.err


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["generate", __file__, "hi"], "not a GGUF file"),
        (["generate", "./no/such/folder", "hi"], "no/such/folder"),
        (["chat", SMOL, "--resume", "missing"], "no saved chat at missing"),
        (["info", "--format", "nf4"], "apply to a model"),
    ],
)
def test_errors_are_one_message(run, arguments, message):
    assert message in run(*arguments, status=1).err


def test_control_codes_do_not_reach_the_terminal():
    assert printable("a\x1b[2J\x9b1m\x07\r\u202e\tb\n你👩‍👧") == "a[2J1m\tb\n你👩‍👧"


def test_a_console_that_is_not_utf8(smol_folder, monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr("sys.stdout", console)
    text = "你好 你好 你好 你好"
    assert cli.main(["generate", str(smol_folder), text, "--raw", "--max-new-tokens", "8"]) == 0
    console.flush()
    assert rb"\u4f60" in console.buffer.getvalue()
