"""The examples, and the README's, run as they stand."""

import json
import re
import runpy
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[1]


def test_readme(tmp_path, monkeypatch, capsys):
    samples = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    (tmp_path / "readme.py").write_text("\n".join(samples), "utf-8")
    monkeypatch.chdir(tmp_path)
    runpy.run_path("readme.py")
    assert "Paris" in capsys.readouterr().out


def test_generate(capsys):
    runpy.run_path(str(ROOT / "examples/generate.py"))
    assert "Paris" in capsys.readouterr().out


def test_chatglm2_stream_chat(shared_data, tmp_path, monkeypatch, capsys):
    runpy.run_path(str(shared_data / "chatglm/make_tiny.py"))["write"](tmp_path)
    monkeypatch.setattr("sys.argv", ["", str(tmp_path), "--max-new-tokens", "5"])
    runpy.run_path(str(ROOT / "examples/chatglm2_stream_chat.py"))
    reused = list(map(int, re.findall(r"\((\d+) tokens reused", capsys.readouterr().out)))
    assert len(reused) == 3 and 0 == reused[0] < reused[1] < reused[2]


@pytest.mark.parametrize("name", ["first_chat", "save_and_reload", "long_document"])
def test_notebook(tmp_path, name):
    notebook = nbformat.read(ROOT / f"examples/{name}.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    replies = [
        html
        for output in outputs
        if "reused" in (html := output.get("data", {}).get("text/html", ""))
    ]
    assert all("<p>" in reply or "<li>" in reply or "<pre>" in reply for reply in replies)
    reused = [int(re.findall(r"\((\d+) reused", reply)[-1]) for reply in replies]
    assert reused[0] == 0 and min(reused[1:]) > (1000 if name == "long_document" else 30)


def test_gsm8k(smol_folder, tmp_path, monkeypatch, capsys):
    problems = [("What is 2 + 2? Answer with just the number.", 4), ("What is 1 + 1?", 31337)]
    lines = [json.dumps({"question": text, "answer": f"#### {n}"}) for text, n in problems]
    (tmp_path / "problems.jsonl").write_text("\n".join(lines))
    monkeypatch.setattr("sys.argv", ["", str(smol_folder), str(tmp_path / "problems.jsonl")])
    runpy.run_path(str(ROOT / "examples/gsm8k.py"))
    assert "accuracy: 50.0% ± 50.0%" in capsys.readouterr().out
