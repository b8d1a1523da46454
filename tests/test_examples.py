"""The examples, and the README's, run as they stand."""

import json
import re
import runpy
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch
from test_serve import serving

ROOT = Path(__file__).parents[1]


@pytest.fixture
def beside_a_save(smol_folder, tmp_path, monkeypatch):
    (tmp_path / "smollm2-int4").symlink_to(smol_folder)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def shortened(pytestconfig, smol_folder):
    """With --brief, code that converts the larger model loads the small one instead."""
    if not pytestconfig.getoption("--brief"):
        return lambda code: code
    return lambda code: code.replace("HuggingFaceTB/SmolLM2-360M-Instruct", smol_folder.as_posix())


def run_code(code):
    Path("sample.py").write_text(code, "utf-8")
    runpy.run_path("sample.py")


def run_samples(page, change=lambda code: code):
    samples = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)
    run_code(change("\n".join(samples)))


@pytest.mark.slow(45)
def test_readme(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_samples(ROOT / "README.md")
    assert "Paris" in capsys.readouterr().out


PAGES = {page.name for page in ROOT.glob("docs/*.md") if "```python" in page.read_text("utf-8")}
# These need a large model. test_placement.py and benchmarks/clients.py make the same calls.
PAGES -= {"agents.md", "gpu-memory.md"}
PAGES -= {"images.md", "fine-tuning.md"}  # see test_walk_throughs.py


@pytest.mark.parametrize(
    "page",
    [
        *sorted(PAGES - {"loading.md", "rag.md"}),
        pytest.param("loading.md", marks=pytest.mark.slow(15)),
        pytest.param("rag.md", marks=pytest.mark.slow(40)),
    ],
)
def test_docs(beside_a_save, capsys, page):
    if page == "gpus.md" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if page in ("server.md", "rag.md"):
        command = re.search(r"lowbit-llm serve (.+)", (ROOT / "docs" / page).read_text("utf-8"))
        with serving(*command[1].split()) as (http, _):
            port = str(http.base_url.port)
            run_samples(ROOT / "docs" / page, lambda code: code.replace("8000", port))
    else:
        run_samples(ROOT / "docs" / page)
    assert "Paris" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name",
    [
        *("bigdl_program", "stock_pipeline", "langchain_chat", "llamaindex_chat"),
        *("embeddings", "compile_and_profile"),
        pytest.param("qlora", marks=pytest.mark.slow(90)),
        pytest.param("ray_batch", marks=pytest.mark.slow(60)),
    ],
)
def test_with_other_libraries(beside_a_save, capsys, name):
    runpy.run_path(str(ROOT / f"examples/{name}.py"))
    assert "Paris" in capsys.readouterr().out


def test_generate(beside_a_save, shortened, capsys):
    run_code(shortened((ROOT / "examples/generate.py").read_text("utf-8")))
    assert "Paris" in capsys.readouterr().out


def test_chatglm2_stream_chat(shared_data, tmp_path, monkeypatch, capsys):
    runpy.run_path(str(shared_data / "chatglm/make_tiny.py"))["write"](tmp_path)
    monkeypatch.setattr("sys.argv", ["", str(tmp_path), "--max-new-tokens", "5"])
    runpy.run_path(str(ROOT / "examples/chatglm2_stream_chat.py"))
    reused = list(map(int, re.findall(r"\((\d+) tokens reused", capsys.readouterr().out)))
    assert len(reused) == 3 and 0 == reused[0] < reused[1] < reused[2]


@pytest.mark.parametrize("name", ["first_chat", "save_and_reload", "long_document"])
@pytest.mark.slow(50)
def test_notebook(tmp_path, shortened, name):
    notebook = nbformat.read(ROOT / f"examples/{name}.ipynb", as_version=4)
    assert any(cell.get("outputs") for cell in notebook.cells), "ship it with its outputs"
    for cell in notebook.cells:
        cell.source = shortened(cell.source)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    replies = [
        html
        for output in outputs
        if "reused" in (html := output.get("data", {}).get("text/html", ""))
    ]
    assert all("<p>" in reply or "<li>" in reply or "<pre>" in reply for reply in replies)
    shown = {each["data"]["text/plain"] for each in outputs if each.output_type == "display_data"}
    results = {each["data"]["text/plain"] for each in outputs if "execution_count" in each}
    assert not results & set(map(repr, shown)), "a reply is shown twice"
    reused = [int(re.findall(r"\((\d+) reused", reply)[-1]) for reply in replies]
    assert reused[0] == 0 and min(reused[1:]) > (1000 if name == "long_document" else 30)


@pytest.mark.slow(50)
def test_gsm8k(smol_folder, tmp_path, monkeypatch, capsys):
    problems = [("What is 2 + 2? Answer with just the number.", 4), ("What is 1 + 1?", 31337)]
    lines = [json.dumps({"question": text, "answer": f"#### {n}"}) for text, n in problems]
    (tmp_path / "problems.jsonl").write_text("\n".join(lines))
    monkeypatch.setattr("sys.argv", ["", str(smol_folder), str(tmp_path / "problems.jsonl")])
    runpy.run_path(str(ROOT / "examples/gsm8k.py"))
    assert "accuracy: 50.0% ± 50.0%" in capsys.readouterr().out
