"""Races lowbit_llm against llama.cpp and OpenVINO, in turns, on the same threads.

usage: python benchmarks/race.py PEERS SIZE [--long] [--unfused] [--avx2]

docs/benchmarks.md describes the method and the PEERS folder.
"""

import argparse
import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from lowbit_llm.kernels.library import active_isa

Figures = dict[str, float]
Runner = Callable[[int, int], Figures]  # prompt tokens, new tokens

# Prompt tokens, new tokens, and the figures that the run gives.
PREFILL, DECODE = (512, 2, ("prefill",)), (1, 64, ("decode",))
LONG = (4096, 32, ("prefill", "decode"))


def output_of(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True
    ).stdout


def run_ours(folder: Path, threads: int, flags: list[str], prompt: int, new: int) -> Figures:
    sizes = "--prompt-tokens", prompt, "--new-tokens", new, "--threads", threads, "--rounds", 1
    return json.loads(
        output_of(sys.executable, "-m", "lowbit_llm", "bench", folder, *sizes, "--json", *flags)
    )


def run_llama(tools: Path, file: Path, threads: int, repack: int, prompt: int, new: int) -> Figures:
    if (prompt, new) == LONG[:2]:
        # This tool times the prefill and the decode after it in a single pass.
        sizes = (
            "-c",
            prompt + 256,
            "-npp",
            prompt,
            "-ntg",
            new,
            "-npl",
            1,
            "--output-format",
            "jsonl",
        )
        flag = "--repack" if repack else "--no-repack"
        lines = output_of(tools / "llama-batched-bench", "-m", file, "-t", threads, flag, *sizes)
        result = json.loads(lines[lines.index("{") : lines.rindex("}") + 1])
        return {"prefill": result["speed_pp"], "decode": result["speed_tg"]}
    kind, sizes = (
        ("prefill", ("-p", prompt, "-n", 0)) if prompt > 1 else ("decode", ("-p", 0, "-n", new))
    )
    options = "-m", file, "-t", threads, "--repack", repack, "-r", 1, "-o", "json"
    return {kind: json.loads(output_of(tools / "llama-bench", *options, *sizes))[0]["avg_ts"]}


def run_openvino(
    python: Path, folder: Path, properties: dict[str, object], prompt: int, new: int
) -> Figures:
    worker = Path(__file__).with_name("openvino_worker.py")
    return json.loads(
        output_of(python, worker, folder, json.dumps(properties), prompt, new).splitlines()[-1]
    )


def peers_of(peers: Path, size: str, threads: int) -> dict[str, dict[str, Runner]]:
    """Each peer's settings."""
    llama = {
        f"{kind} repack {repack}": partial(
            run_llama, peers / "llama/bin", peers / size / f"{kind}.gguf", threads, repack
        )
        for kind in ("Q4_0", "Q4_K_M", "IQ4_XS")
        for repack in (0, 1)
    }
    default = {"INFERENCE_NUM_THREADS": threads}
    tuned = default | {
        "INFERENCE_PRECISION_HINT": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 128 if size == "1.7B" else 64,
    }
    openvino = {
        name: partial(
            run_openvino, peers / "venv/bin/python", peers / size / "openvino", properties
        )
        for name, properties in (("default", default), ("f32, wide groups", tuned))
    }
    return {"llama.cpp": llama, "OpenVINO": openvino}


def race(
    entrants: dict[str, dict[str, Runner]], row: tuple[int, int, tuple[str, ...]], rounds: int
) -> None:
    """Every setting runs in the first round, and each entrant's best ones in the others."""
    prompt, new, kinds = row
    results: dict[str, dict[str, list[Figures]]] = defaultdict(lambda: defaultdict(list))

    def best_setting(entrant: str, kind: str) -> str:
        return max(
            results[entrant], key=lambda name: max(run[kind] for run in results[entrant][name])
        )

    for round_number in range(rounds):
        for entrant, settings in entrants.items():
            names = {best_setting(entrant, kind) for kind in kinds} if round_number else settings
            for name in names:
                results[entrant][name].append(settings[name](prompt, new))
                print(entrant, name, results[entrant][name][-1], file=sys.stderr, flush=True)
    for kind in kinds:
        print(f"{kind}, prompt of {prompt} tokens")
        ours = max(run[kind] for run in results["lowbit_llm"]["int4"])
        for entrant in entrants:
            name = best_setting(entrant, kind)
            speeds = [run[kind] for run in results[entrant][name]]
            print(
                f"  {entrant} ({name}): {max(speeds):.1f} tokens/s, "
                f"slowest round {min(speeds):.1f}; "
                f"ours is {ours / max(speeds):.2f}x",
                flush=True,
            )
        if kind == "decode":
            runs = results["lowbit_llm"]["int4"]
            read, limit = (
                max(run[key] for run in runs) for key in ("bytes_per_second", "bandwidth")
            )
            print(f"  ours reads {read / 1e9:.1f} of {limit / 1e9:.1f} GB/s ({read / limit:.0%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("size")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long", action="store_true", help="4,096 tokens, and decode after them")
    parser.add_argument("--unfused", action="store_true", help="also run optimize_model=False")
    parser.add_argument("--avx2", action="store_true", help="PEERS must hold an AVX2 llama.cpp")
    arguments = parser.parse_args()
    if arguments.avx2:
        os.environ |= {"LOWBIT_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "OV_CPU_MAX_ISA": "AVX2"}
    saved = arguments.peers / arguments.size / "lowbit"
    output_of(sys.executable, "-m", "lowbit_llm", "convert", saved.with_name("hf"), saved)
    entrants = {"lowbit_llm": {"int4": partial(run_ours, saved, arguments.threads, [])}}
    if arguments.unfused:
        entrants["unfused"] = {
            "int4": partial(run_ours, saved, arguments.threads, ["--no-optimize"])
        }
    entrants |= peers_of(arguments.peers, arguments.size, arguments.threads)
    print(f"{arguments.size}, {active_isa()}, {arguments.threads} threads")
    for row in [LONG] if arguments.long else [PREFILL, DECODE]:
        race(entrants, row, arguments.rounds)


if __name__ == "__main__":
    main()
