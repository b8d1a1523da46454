"""benchmarks/large_machine.py, on tiny shapes."""

import os
import sys
import time

import pytest
import torch

from lowbit_llm.kernels.library import library_path

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it forks")


@pytest.fixture
def script(monkeypatch):
    import large_machine

    monkeypatch.setenv("LOWBIT_LIBRARY", str(library_path()))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(sys, "path", list(sys.path))
    return large_machine


@pytest.mark.slow(30)
@pytest.mark.skipif(torch.cuda.is_available(), reason="a process that has used CUDA cannot fork")
def test_a_visit_races_every_shape_and_names_what_it_could_not_run(script, tmp_path):
    script.main([str(tmp_path), "--tiny", "--skip", "twins"])
    table, missing, details = (tmp_path / "report.md").read_text().split("\n## ")
    for shape in script.PLACES:
        assert all(f"| {shape} cpu, {kind} |" in table for kind in script.SPEEDS)
        assert f"{shape} cpu llama.cpp: no --llama was given" in missing
    assert table.count("we are") == 6 and "warning" not in details
    assert "llama-8b cuda ours: there is no CUDA device" in missing
    assert "failed" not in missing and "routed_experts" in details


def test_figures_outlive_a_step_that_hangs_or_crashes(script, tmp_path, monkeypatch):
    def step(ending):
        yield {"runs": len(results.read())}
        if ending:
            time.sleep(600) if ending == "hang" else os._exit(3)

    monkeypatch.setattr(script, "step", step, raising=False)
    steps = [script.Step(name or "good", "step", (name,)) for name in ("", "hang", "crash")]
    steps.append(script.Step("later", "step", ("",), needs=("crash",)))
    results = script.Results(tmp_path, steps)
    script.visit(steps[1:2], results, 60, 1)
    assert "- good: not reached\n- hang: stopped at its time limit" in results.report()
    for _ in range(2):
        script.visit([steps[0], *steps[2:]], results, 60, 60)
    report = (tmp_path / "report.md").read_text()
    assert "crash: its process ended with 3\n- later: it needs the step crash" in report
    assert "- good, runs: 2" in report and "- crash, runs:" in report
