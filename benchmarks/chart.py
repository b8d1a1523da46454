"""Draws the README's chart from what race.py and quality.py recorded with --results.

usage: python benchmarks/chart.py RESULTS.json CHART.svg
"""

import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

# Each program's names in the two benchmarks.
PROGRAMS = {
    "lowbit_llm int4": ("ours lowbit", "int4"),
    "llama.cpp Q4_0": ("llama.cpp Q4_0", "Q4_0.gguf"),
    "llama.cpp Q4_K_M": ("llama.cpp Q4_K_M", "Q4_K_M.gguf"),
    "llama.cpp IQ4_XS": ("llama.cpp IQ4_XS", "IQ4_XS.gguf"),
    "OpenVINO int4": ("OpenVINO", "openvino"),
}
PANELS = {
    "prefill 512": ("Prefill, tokens/s", "{:.0f}"),
    "decode 1": ("Decode, tokens/s", "{:.1f}"),
    "KL": ("KL to float32 (lower is closer)", "{:.3f}"),
}


def record(file: Path | None, figures: dict[str, dict[str, float]]) -> None:
    if file is None:
        return
    results = json.loads(file.read_text()) if file.exists() else {}
    for row, values in figures.items():
        results[row] = results.get(row, {}) | {key: round(each, 4) for key, each in values.items()}
    file.write_text(json.dumps(results, indent=1) + "\n")


def main() -> None:
    results = json.loads(Path(sys.argv[1]).read_text())
    figure = Figure((9, 2), layout="constrained")
    for axes, (row, (title, format)) in zip(
        figure.subplots(1, len(PANELS), sharey=True), PANELS.items(), strict=True
    ):
        values = [results[row][names[row == "KL"]] for names in PROGRAMS.values()]
        bars = axes.barh(list(PROGRAMS), values, color=["#1f6feb"] + ["#9aa4b2"] * 4)
        axes.bar_label(bars, fmt=format, padding=3)
        axes.set_title(title, loc="left", fontsize=10)
        axes.set(xticks=[], xlim=(0, max(values) * 1.25), ylim=(len(values) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(length=0)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(sys.argv[2], metadata={"Date": None})


if __name__ == "__main__":
    main()
