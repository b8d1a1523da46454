"""The examples, and the README's, run as they stand."""

import json
import re
import runpy
from pathlib import Path

import nbclient
import nbformat
import pytest
from test_serve import serving

ROOT = Path(__file__).parents[1]


@pytest.fixture
def beside_a_save(smol_folder, tmp_path, monkeypatch):
    (tmp_path / "smollm2-int4").symlink_to(smol_folder)
    monkeypatch.chdir(tmp_path)


def run_samples(page, change=lambda code: code):
    samples = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)
    Path("samples.py").write_text(change("\n".join(samples)), "utf-8")
    runpy.run_path("samples.py")


def test_readme(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_samples(ROOT / "README.md")
    assert "Paris" in capsys.readouterr().out


@pytest.mark.parametrize(
    "page", [page.name for page in ROOT.glob("docs/*.md") if "```python" in page.read_text("utf-8")]
)
def test_docs(beside_a_save, capsys, page):
    if page == "server.md":
        with serving("smollm2-int4") as (http, _):
            port = str(http.base_url.port)
            run_samples(ROOT / "docs" / page, lambda code: code.replace("8000", port))
    else:
        run_samples(ROOT / "docs" / page)
    assert "Paris" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name",
    [
        *("bigdl_program", "stock_pipeline", "langchain_chat", "llamaindex_chat"),
        *("embeddings", "compile_and_profile", "qlora", "ray_batch"),
    ],
)
def test_with_other_libraries(beside_a_save, capsys, name):
    runpy.run_path(str(ROOT / f"examples/{name}.py"))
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
