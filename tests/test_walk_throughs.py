"""Every sample of a walk-through runs as it stands, in the page's order."""

import os
import re
import runpy
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from PIL import Image
from test_serve import serving

DOCS = Path(__file__).parents[1] / "docs"


def shell(script, typed=""):
    path = os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))
    options = {"input": typed, "capture_output": True, "text": True, "timeout": 900}
    done = subprocess.run(["bash", "-ec", script], env=os.environ | {"PATH": path}, **options)
    assert done.returncode == 0 and "error:" not in done.stderr, done.stderr
    return done.stdout


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys, pytestconfig):
    """Returns what each sample has printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOWBIT_CACHE", str(tmp_path / "cache"))

    def follow(page):
        text, printed, names, port = (DOCS / page).read_text("utf-8"), [], {}, "8000"
        text = text.replace("360M", "135M") if pytestconfig.getoption("--brief") else text
        with ExitStack() as servers:
            for kind, code in re.findall(r"```(\w*)\n(.*?)```", text, re.S):
                if kind == "python":
                    Path("sample.py").write_text(code, "utf-8")
                    names = runpy.run_path("sample.py", names)
                    printed.append(capsys.readouterr().out)
                elif kind == "console":
                    command, *typed = re.findall(r"^(?:\$|>>>) (.*)", code, re.M)
                    printed.append(shell(command, "\n".join(typed)))
                elif code.startswith("lowbit-llm serve"):
                    port = str(servers.enter_context(serving(*code.split()[2:]))[0].base_url.port)
                else:
                    printed.append(shell(code.replace("8000", port)))
        return printed

    return follow


@pytest.mark.slow(60)
def test_coming_from_ollama(follow):
    first, chat, resumed, served, kept = follow("from-ollama.md")
    assert "Paris" in first and "Rome" in chat and "Madrid" in resumed and "Lisbon" in served
    assert re.search(r"-Instruct +\w{12} +int4", kept) and "Removed" in kept


@pytest.mark.slow(150)
def test_fine_tuning_and_sharing(follow):
    _, _, merged, exported, new_tokens = follow("fine-tuning.md")
    assert "Marzipan" in merged and "Marzipan" in exported and "trainable params" in new_tokens
    assert Path("parrot-float/chat_template.jinja").exists()


@pytest.mark.slow(70)
def test_images(follow):
    Image.new("RGB", (64, 64), "red").save("photo.jpg")
    in_python, _, in_a_terminal = follow("images.md")
    assert "red" in in_python.lower() and "red" in in_a_terminal.lower()
