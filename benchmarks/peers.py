"""Runs llama.cpp or OpenVINO once, and gives its tokens per second."""

import json
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

Figures = dict[str, float]
Runner = Callable[[int, int], Figures]  # takes prompt tokens and new tokens


def output_of(*command: object) -> str:
    words = list(map(str, command))
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout


def run_llama_batched(
    tools: Path,
    file: Path,
    threads: int,
    repack: int,
    prompt: int,
    new: int,
    streams: int = 1,
    placement: str = "",
) -> Figures:
    """This tool times the prefill and the decode after it in a single pass."""
    options = f"-c {streams * (prompt + 256)} -npp {prompt} -ntg {new} -npl {streams} -t {threads}"
    options += f" --output-format jsonl {'--repack' if repack else '--no-repack'} {placement}"
    lines = output_of(tools / "llama-batched-bench", "-m", file, *options.split())
    result = json.loads(lines[lines.index("{") : lines.rindex("}") + 1])
    return {"prefill": result["speed_pp"], "decode": result["speed_tg"]}


def run_llama(
    tools: Path, file: Path, threads: int, repack: int, prompt: int, new: int, placement: str = ""
) -> Figures:
    """`placement` holds options such as -ngl."""
    if prompt > 1 and new > 2:
        return run_llama_batched(tools, file, threads, repack, prompt, new, 1, placement)
    model = "-m", file, "-t", threads
    kind, sizes = ("prefill", f"-p {prompt} -n 0") if prompt > 1 else ("decode", f"-p 0 -n {new}")
    options = f"{sizes} --repack {repack} -r 1 -o json {placement}"
    return {
        kind: json.loads(output_of(tools / "llama-bench", *model, *options.split()))[0]["avg_ts"]
    }


def run_openvino(
    python: Path, folder: Path, properties: dict[str, object], prompt: int, new: int
) -> Figures:
    worker = Path(__file__).with_name("openvino_worker.py")
    output = output_of(python, worker, folder, json.dumps(properties), prompt, new)
    return json.loads(output.splitlines()[-1])


def find_peers(peers: Path, size: str, threads: int) -> dict[str, dict[str, Runner]]:
    """The settings of each peer whose files are there."""
    found: dict[str, dict[str, Runner]] = {}
    for kind in ("Q4_0", "Q4_K_M", "IQ4_XS", "MXFP4", "Q2_K", "Q3_K_M", "IQ3_S"):
        if (file := peers / size / f"{kind}.gguf").exists():
            run = partial(run_llama, peers / "llama/bin", file, threads)
            found[f"llama.cpp {kind}"] = {f"repack {flag}": partial(run, flag) for flag in (0, 1)}
    if (folder := peers / size / "openvino").exists():
        default = {"INFERENCE_NUM_THREADS": threads}
        group = 64 if size in ("135M", "360M") else 128
        tuned = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": group}
        run = partial(run_openvino, peers / "venv/bin/python", folder)
        found["OpenVINO"] = {"default": partial(run, default), "f32": partial(run, default | tuned)}
    return found
