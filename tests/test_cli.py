import io
import json
import os
import re
import subprocess
import sys

import pytest
from tiny import byte_tokenizer, float_model, low_bit_model

from lowbit_llm import AutoModelForCausalLM, cli, explain
from lowbit_llm.cli import arguments
from lowbit_llm.cli.local import Local
from lowbit_llm.cli.terminal import printable
from lowbit_llm.formats import FORMATS
from lowbit_llm.kernels.library import active_isa

SCRIPT = os.path.join(os.path.dirname(sys.executable), "lowbit-llm")


@pytest.fixture(scope="module")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    low_bit_model().save_low_bit(folder)
    return folder


@pytest.fixture
def run(capsys, monkeypatch):
    def run_command(*arguments, typed="", status=0):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        assert cli.main(list(map(str, arguments))) == status
        return capsys.readouterr()

    return run_command


@pytest.mark.slow(25)
def test_eval_scores_a_save_on_a_task(smol_folder, tmp_path):
    capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo"}
    rows = [{"country": country, "answer": at} for at, country in enumerate(capitals)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    task = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.json"}, "cache_dir": "cache"},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "The capital of {{country}} is",
        "doc_to_choice": list(capitals.values()),
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "capitals.yaml").write_text(json.dumps(task))
    flags = f"--model hf --model_args pretrained={smol_folder} --device cpu --tasks capitals.yaml"
    command = [SCRIPT, "eval", *flags.split(), "--output_path", "scores"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    scores = json.loads(next(tmp_path.glob("scores/*/results*.json")).read_text())
    assert scores["results"]["capitals"]["acc,none"] == 1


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
        and "takes the last message back" in first.err
        and first.err.count("reused") == 3
    )
    resumed = run(*command, "--resume", tmp_path / "a chat", typed="What is my favourite number?")
    assert "417" in resumed.out and "(0 reused" not in resumed.err


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["generate", __file__, "hi"], "not a GGUF file"),
        (["generate", "./no/such/folder", "hi"], "no such folder or file: ./no/such/folder"),
        (["chat", "tests/fixture"], "no such folder.*Did you mean tests/fixtures"),
        (["chat", "llama3.2:1b"], "a name from Ollama's library"),
        (["generate", "--url", "127.0.0.1:0", "hi"], "Is `lowbit-llm serve` running"),
        (["convert", "MODEL", "out.gguf"], "saves a folder of safetensors"),
        (["chat", "MODEL", "--resume", "missing"], "no saved chat at missing"),
        (["info", "--format", "nf4"], "apply to a model"),
    ],
)
def test_errors_are_one_message(run, tiny_folder, arguments, message, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    arguments = [tiny_folder if each == "MODEL" else each for each in arguments]
    assert re.search(message, run(*arguments, status=1).err)


@pytest.mark.parametrize(
    "words, message",
    [
        ("chat model --temprature 1", "Did you mean --temperature?"),
        ("genrate model", "Did you mean generate?"),
        ("chat", "name a model, or a running server"),
        ("chat --url host --kv-cache int8", "--kv-cache has no effect with --url"),
    ],
)
def test_a_mistyped_command_line(words, message, capsys):
    with pytest.raises(SystemExit):
        cli.main(words.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "words, model, prompt",
    [
        ("generate m --raw hi", "m", "hi"),
        ("generate m --raw -- -hi", "m", "-hi"),
        ("generate --url u hi", None, "hi"),
        ("generate --url u m -", "m", "-"),
        ("chat --url u m", "m", None),
    ],
)
def test_the_model_and_the_prompt_are_told_apart(words, model, prompt):
    parsed = arguments.parse(words.split())
    assert (parsed.model, parsed.prompt) == (model, prompt)


def test_the_flags_know_every_format():
    assert list(arguments.FORMATS) == list(FORMATS)


@pytest.mark.parametrize(
    "words", ["--help", "chat --typo", "list", "generate --url 127.0.0.1:0 hi"]
)
@pytest.mark.parametrize("program", [["-m", "lowbit_llm"], [SCRIPT]], ids=["module", "script"])
def test_light_commands_import_no_torch(program, words):
    command = [sys.executable, "-X", "importtime", *program, *words.split()]
    imports = subprocess.run(command, capture_output=True, text=True, input="").stderr
    assert "lowbit_llm.cli" in imports and not re.search(r"\| +(torch|transformers|numpy)", imports)


def test_text_that_is_piped_to_a_chat_is_one_message(run, tiny_folder, monkeypatch):
    asked = []
    monkeypatch.setattr(Local, "reply", lambda _, text, *__, **___: asked.append(text))
    run("chat", tiny_folder, typed="one\n/save file\ntwo\n")
    run("chat", tiny_folder, "Why?", typed="one\ntwo\n")
    run("chat", tiny_folder, "--lines", typed="one\ntwo\n")
    assert asked == ["one\n/save file\ntwo", "one\ntwo\n\nWhy?", "one", "two"]


def test_repeated_layers_share_a_line(smol):
    report = repr(explain(smol))
    assert "model.layers.{0-29}: fused" in report and len(report.splitlines()) < 30
    assert "model.layers.{0-29}.mlp.up_proj: int4 [1536, 576]" in report


def test_control_codes_do_not_reach_the_terminal():
    assert printable("a\x1b[2J\x9b1m\x07\r\u202e\tb\n你👩‍👧") == "a[2J1m\tb\n你👩‍👧"


def test_a_console_that_is_not_utf8(smol_folder, monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr("sys.stdout", console)
    text = "你好 你好 你好 你好"
    assert cli.main(["generate", str(smol_folder), text, "--raw", "--max-new-tokens", "8"]) == 0
    console.flush()
    assert rb"\u4f60" in console.buffer.getvalue()


@pytest.fixture
def prompt_of(tiny_folder, monkeypatch, capsys):
    """What `generate` gives the model, or its error, if these bytes are piped in."""
    loaded = AutoModelForCausalLM.load_low_bit(tiny_folder), byte_tokenizer()
    monkeypatch.setattr("lowbit_llm.cli.loading.load_generator", lambda _: loaded)
    monkeypatch.setattr(Local, "continue_text", lambda _, text, show: show(text, False))
    monkeypatch.setattr("lowbit_llm.cli.piped._PATIENCE_SECONDS", 0)

    def run_generate(piped, *prompt):
        reader, writer = os.pipe()
        with open(reader, encoding="ascii") as stdin, open(writer, "wb") as source:
            if piped is not None:
                source.write(piped)
                source.close()
            monkeypatch.setattr("sys.stdin", stdin)
            cli.main(["generate", "model", "--raw", *prompt])
        said = capsys.readouterr()
        return said._replace(out=said.out.removesuffix("\n"))

    return run_generate


def test_piped_text_comes_before_the_prompt(prompt_of, monkeypatch):
    text = "你好\r\nthere\r\n".encode("utf-8-sig")
    assert prompt_of(text, "Why?").out == "你好\nthere\n\nWhy?"
    assert prompt_of(text).out == prompt_of(text, "-").out == "你好\nthere"
    assert prompt_of(b"", "Why?") == ("Why?", "")
    idle = prompt_of(None, "Why?")
    assert idle.out == "Why?" and "nothing has come from the pipe" in idle.err
    assert "no prompt" in prompt_of(b"").err
    assert "line 2, is not UTF-8" in prompt_of(b"a\ncaf\xe9", "Why?").err
    monkeypatch.setattr("lowbit_llm.cli.piped._MOST_CHARACTERS", 5)
    assert "is over 5 characters" in prompt_of(text).err


def test_a_piped_chat_may_start_with_a_bom(tiny_folder, monkeypatch, capsys):
    typed = "/clear\r\n".encode("utf-8-sig") + b"caf\xe9\r\n"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed), "cp1252"))
    assert cli.main(["chat", str(tiny_folder), "--max-new-tokens", "1"]) == 0
    said = capsys.readouterr().err
    assert "[cleared]" in said and "is not UTF-8" in said


def test_flags_that_would_have_no_effect(run, tiny_folder, capsys):
    command = "generate", tiny_folder, "hi", "--max-new-tokens", 1
    assert "no effect" in run(*command, "--draft", tiny_folder, "--lookahead", 0).err
    with pytest.raises(SystemExit):
        run(*command, "--top-p", 90)
    assert "from 0 to 1" in capsys.readouterr().err


def test_nan_logits_are_one_message(run, tokenizer, monkeypatch):
    model = low_bit_model()
    model.model.norm.weight.data.fill_(float("nan"))
    monkeypatch.setattr("lowbit_llm.cli.loading.load_generator", lambda _: (model, tokenizer))
    assert "NaN" in run("generate", "model", "hi", status=1).err
