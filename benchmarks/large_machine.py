"""Checks and measures lowbit_llm in a short visit to a machine with many cores or a GPU.

It needs no network. Each step runs in a process of its own, with a time limit, and adds its figures
to FOLDER/results.jsonl as they come. FOLDER/report.md shows them, and names what has not run.
A second run with the same folder goes on with the steps that have not finished.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parents[1]
# Where each shape is raced. "hybrid" is 8 GB of the GPU, and the CPU.
PLACES = {
    "llama-8b": ("cuda", "cpu"),
    "qwen3.5-9b": ("cuda", "cpu"),
    "qwen3.5-35b-a3b": ("hybrid", "cpu"),
}
SPEEDS, PEERS = ("prefill", "decode", "16 streams"), ("llama.cpp", "bfloat16")
FORK = multiprocessing.get_context("fork")


@dataclass
class Step:
    name: str
    function: str  # of this file, or else of large_machine_steps.py
    arguments: tuple[Any, ...] = ()
    needs: tuple[str, ...] = ()  # earlier steps
    obstacle: str | None = None  # why it cannot run here


def checked(*command: object) -> str:
    """Returns the last line of the output."""
    words = list(map(str, command))
    done = subprocess.run(words, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    print(output := done.stdout.decode(errors="replace"))
    last = output.strip().rpartition("\n")[2]
    if done.returncode:
        raise RuntimeError(f"{Path(words[0]).name} ended with {done.returncode}: {last}")
    return last


def build_ours() -> Iterator[dict[str, Any]]:
    if given := os.environ.get("LOWBIT_LIBRARY"):
        yield {"given": given}
    else:
        checked(sys.executable, "native_build.py", "host")


def build_llama(source: Path, folder: Path, with_cuda: bool) -> Iterator[dict[str, Any]]:
    import ninja

    os.nice(19)
    os.environ["PATH"] += os.pathsep + ninja.BIN_DIR
    off = "OPENSSL", "BUILD_TESTS", "BUILD_SERVER", "BUILD_EXAMPLES", "BUILD_APP"
    options = ["-GNinja", "-DCMAKE_BUILD_TYPE=Release", *(f"-DLLAMA_{name}=OFF" for name in off)]
    options += ["-DGGML_CUDA=ON", "-DCMAKE_CUDA_ARCHITECTURES=native"] if with_cuda else []
    checked("cmake", "-S", source, "-B", folder, *options)
    checked("ninja", "-C", folder, "llama-bench", "llama-batched-bench")
    yield {"CUDA": with_cuda}


def check_twins() -> Iterator[dict[str, Any]]:
    """The project's own tests, which take every instruction set and device that they find."""
    tests = sorted((ROOT / "tests").glob("test_*.py"))
    for file in (each for each in tests if re.search(r"def test\w*twin", each.read_text("utf-8"))):
        try:
            yield {file.name: checked(sys.executable, "-m", "pytest", "-qrs", "-k", "twin", file)}
        except RuntimeError as error:
            yield {file.name: f"FAILED: {error}"}


def race_llama(tools: Path, file: Path, shape: str, place: str, tiny: bool) -> Iterator[Any]:
    if place != "cpu":
        devices = subprocess.check_output([tools / "llama-bench", "--list-devices"], text=True)
        if not re.search(r"(CUDA|ROCm)\d", devices):
            raise RuntimeError("this llama.cpp was built without the GPU")
    steps = importlib.import_module("large_machine_steps")
    yield from steps.race_llama(tools, file, shape, place, tiny)


def find_accelerator() -> str | None:
    """In a child, because a process that has started CUDA cannot fork."""
    with FORK.Pool(1) as pool:
        return pool.apply(_accelerator)


def _accelerator() -> str | None:
    device = torch.accelerator.current_accelerator(check_available=True)
    return device and device.type


def plan(arguments: argparse.Namespace, accelerator: str | None) -> Iterator[Step]:
    folder, tiny, llama = arguments.folder, arguments.tiny, arguments.llama
    no_gpu = None if accelerator == "cuda" else "there is no CUDA device"
    no_llama = None if llama else "no --llama was given"
    yield Step("build", "build_ours")
    is_source, tools = llama is not None and (llama / "CMakeLists.txt").exists(), llama
    if is_source:
        with_cuda, tools = not no_gpu and bool(shutil.which("nvcc")), folder / "llama/bin"
        yield Step("build llama.cpp", "build_llama", (llama, folder / "llama", with_cuda))
    yield Step("machine", "describe_machine", needs=("build",))
    yield Step("twins", "check_twins", needs=("build",))
    no_device = None if accelerator else "there is no accelerator"
    yield Step("families on the device", "compare_families", (accelerator,), ("build",), no_device)
    for shape, places in PLACES.items():
        ours, gguf = folder / shape / "lowbit", folder / shape / "Q4_0.gguf"
        saved, written = f"{shape} checkpoint", f"{shape} GGUF file"
        yield Step(saved, "write_ours", (shape, tiny, ours), ("build",))
        yield Step(written, "write_gguf", (shape, tiny, gguf), (), no_llama)
        for place in places:
            row, obstacle = f"{shape} {place}", None if place == "cpu" else no_gpu
            yield Step(f"{row} ours", "race_ours", (ours, place, tiny), (saved,), obstacle)
            needs = (written, "build llama.cpp")[: 1 + is_source]
            racing = tools, gguf, shape, place, tiny
            yield Step(f"{row} llama.cpp", "race_llama", racing, needs, obstacle or no_llama)
            if place == "cuda":
                yield Step(f"{row} bfloat16", "race_bfloat16", (shape, place, tiny), (), obstacle)
    # These are the slowest, and say the least.
    for shape in (shape for shape, places in PLACES.items() if "cuda" in places):
        yield Step(f"{shape} cpu bfloat16", "race_bfloat16", (shape, "cpu", tiny))


class Results:
    def __init__(self, folder: Path, steps: list[Step]) -> None:
        self.folder, self._names = folder, [step.name for step in steps]
        self._file = folder / "results.jsonl"
        self._file.touch()

    def add(self, step: str, figures: dict[str, Any]) -> None:
        with self._file.open("a") as file:
            file.write(json.dumps({"step": step} | figures) + "\n")
        (self.folder / f"report.{os.getpid()}").write_text(self.report())
        (self.folder / f"report.{os.getpid()}").replace(self.folder / "report.md")

    def read(self) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = defaultdict(dict)
        for line in self._file.read_text().splitlines():
            with suppress(ValueError):  # a line that was cut off
                row = json.loads(line)
                found[row.pop("step")] |= row
        return found

    def is_done(self, step: str) -> bool:
        return self.read()[step].get("status") == "done"

    def report(self) -> str:
        found = self.read()
        table = ["| Tokens per second | Ours | llama.cpp | bfloat16 |", "|---|--:|--:|--:|"]
        for row in (name.removesuffix(" ours") for name in self._names if name.endswith(" ours")):
            for kind in SPEEDS:
                ours, *peers = (found[f"{row} {who}"].get(kind) for who in ("ours", *PEERS))
                cells = [f"{speed:.1f}" if speed else "" for speed in (ours, *peers)]
                cells[1:] = [
                    f"{cell} (we are {ours / speed:.2f}x)" if ours and speed else cell
                    for cell, speed in zip(cells[1:], peers, strict=True)
                ]
                table += [f"| {row}, {kind} | {' | '.join(cells)} |"] if any(cells) else []
        details, missing = [], []
        for name in self._names:
            if (status := found[name].get("status", "not reached")) != "done":
                missing.append(f"- {name}: {status}")
            details += [
                f"- {name}, {key}: {f'{value:.3g}' if isinstance(value, float) else value}"
                for key, value in found[name].items()
                if key not in ("status", *SPEEDS)
            ]
        return "\n".join([*table, "", "## Not run", *missing, "", "## Details", *details, ""])


class Running:
    """A step in a process group of its own, so that its programs stop and end with it."""

    def __init__(self, step: Step, results: Results) -> None:
        self.step, self._results = step, results
        results.add(step.name, {"status": "cut off"})
        self.process = FORK.Process(target=self._run)
        self.process.start()
        os.setpgid(self.process.pid, 0)

    def _run(self) -> None:
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        name, function, start = self.step.name, self.step.function, time.monotonic()
        with (self._results.folder / f"{name}.log").open("w", buffering=1) as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
            sys.stdout = sys.stderr = log
            # A kernel that gives way to a slower one says so in a warning.
            warnings.showwarning = lambda message, *_: self._results.add(
                name, {f"warning {str(message)[:30]!r}": str(message)}
            )
            try:
                run = globals().get(function)
                run = run or getattr(importlib.import_module("large_machine_steps"), function)
                for figures in run(*self.step.arguments):
                    self._results.add(name, figures)
                status = "done"
            except Exception as error:
                traceback.print_exc()
                print(getattr(error, "stderr", None) or "")
                status = f"failed, see its log: {error!r:.200}"
        self._results.add(name, {"status": status, "seconds": round(time.monotonic() - start)})

    def send(self, number: signal.Signals) -> None:
        if self.process.is_alive():
            os.killpg(self.process.pid, number)

    def finish(self, seconds: float) -> None:
        try:
            self.process.join(max(seconds, 0))
        finally:
            if self.process.is_alive():
                self.send(signal.SIGKILL)
                self.process.join()
                self._results.add(self.step.name, {"status": "stopped at its time limit"})
            elif code := self.process.exitcode:
                self._results.add(self.step.name, {"status": f"its process ended with {code}"})


def visit(steps: list[Step], results: Results, seconds: float, longest: float) -> None:
    """llama.cpp builds meanwhile, and pauses for each race. What needs it waits until the end."""
    end, background = time.monotonic() + seconds, None
    queue = [step for step in steps if not results.is_done(step.name)]
    try:
        while queue and time.monotonic() < end:
            is_building = background is not None and background.process.is_alive()
            ready = [s for s in queue if not (is_building and "build llama.cpp" in s.needs)]
            if not ready:
                background.finish(end - time.monotonic())
                continue
            queue.remove(step := ready[0])
            lacking = [f"it needs the step {n}" for n in step.needs if not results.is_done(n)]
            if obstacle := step.obstacle or next(iter(lacking), None):
                results.add(step.name, {"status": obstacle})
            elif step.name == "build llama.cpp":
                background = Running(step, results)
            else:
                if is_building and step.function.startswith("race"):
                    background.send(signal.SIGSTOP)
                Running(step, results).finish(min(longest, end - time.monotonic()))
                if is_building:
                    background.send(signal.SIGCONT)
            print(f"{step.name}: {results.read()[step.name]}", flush=True)
    finally:
        if background is not None:
            background.finish(0)


def main(argv: list[str] | None = None) -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda name: Path(name).resolve(), help="needs 60 GB")
    parser.add_argument("--minutes", type=float, default=10, help="for the whole run")
    parser.add_argument("--step-minutes", type=float, default=2, help="for any one step")
    parser.add_argument(
        "--llama",
        type=lambda name: Path(name).resolve(),
        help="llama.cpp's source, or the folder of its llama-bench and llama-batched-bench",
    )
    parser.add_argument("--skip", default="$^", help="leaves out the steps whose names it matches")
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, to try this script")
    arguments = parser.parse_args(argv)
    if arguments.llama and not any(
        (arguments.llama / name).exists() for name in ("CMakeLists.txt", "llama-bench")
    ):
        parser.error(f"{arguments.llama} has neither llama.cpp's source nor llama-bench")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.path.insert(0, str(ROOT))
    accelerator = find_accelerator()
    if accelerator is None:  # or else an import might start it
        importlib.import_module("large_machine_steps")
    steps = list(plan(arguments, accelerator))
    for step in steps:
        step.obstacle = "skipped" if re.search(arguments.skip, step.name) else step.obstacle
    results = Results(arguments.folder, steps)
    seconds = 60 * arguments.minutes - (time.monotonic() - started) - 2
    visit(steps, results, seconds, 60 * arguments.step_minutes)
    print(report := results.report())
    (arguments.folder / "report.md").write_text(report)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the steps end too
    main()
