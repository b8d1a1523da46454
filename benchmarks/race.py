"""Races lowbit_llm against llama.cpp and OpenVINO, in turns, on the same threads.

docs/benchmarks.md describes the method and the PEERS folder.
"""

import argparse
import os
import re
import sys
from collections import defaultdict
from pathlib import Path

import torch
from chart import record
from peers import Figures, Runner, find_peers

from lowbit_llm import AutoModelForCausalLM
from lowbit_llm.generation.timing import streamed_bytes, time_generate
from lowbit_llm.kernels.library import active_isa
from lowbit_llm.kernels.limits import read_bandwidth

# Prompt tokens, new tokens, and the figures that the run gives.
ROWS = {
    "prefill": (512, 2, ["prefill"]),
    "decode": (1, 64, ["decode"]),
    "long": (4096, 32, ["prefill", "decode"]),
    "longer": (8192, 32, ["prefill", "decode"]),
    "longest": (16384, 32, ["prefill", "decode"]),
}


def our_runner(folder: Path, name: str) -> Runner:
    """`name` is a saved model or a GGUF file in the folder, perhaps with ":unfused" or ":int8"."""
    path, _, kind = name.partition(":")
    options = {"optimize_model": False} if kind == "unfused" else {"kv_cache": kind or None}
    model = AutoModelForCausalLM.from_pretrained(folder / path, **options)

    def run(prompt: int, new: int) -> Figures:
        time_generate(model, min(prompt, 512), 2)
        figures = time_generate(model, prompt, new)
        read = figures["decode"] * (streamed_bytes(model) + figures["cache_bytes"])
        return figures | ({"read": read, "bandwidth": read_bandwidth()} if new > 2 else {})

    return run


def race(entrants: dict[str, dict[str, Runner]], row: str, rounds: int) -> dict[str, Figures]:
    """Every setting runs in the first round. The others skip what was far behind.

    Returns the best speeds, by kind and entrant.
    """
    prompt, new, kinds = ROWS[row]
    results: dict[str, dict[str, list[Figures]]] = defaultdict(lambda: defaultdict(list))

    def best(entrant: str, kind: str) -> tuple[float, str]:
        return max((run[kind], name) for name, runs in results[entrant].items() for run in runs)

    def best_peer(kind: str) -> float:
        return max(best(entrant, kind)[0] for entrant in entrants if not entrant.startswith("ours"))

    def contenders(entrant: str) -> set[str]:
        has_rival = entrant.startswith("ours") or f"ours {entrant.split()[-1]}.gguf" in entrants
        close = [k for k in kinds if has_rival or best(entrant, k)[0] > 0.75 * best_peer(k)]
        return {best(entrant, kind)[1] for kind in close}

    for number in range(rounds):
        for entrant, settings in entrants.items():
            for name in contenders(entrant) if number else settings:
                results[entrant][name].append(settings[name](prompt, new))
                print(entrant, name, results[entrant][name][-1], file=sys.stderr, flush=True)
    for kind in kinds:
        print(f"{kind}, prompt of {prompt}: best and worst tokens/s, and best over best peer")
        for entrant in entrants:
            speed, name = best(entrant, kind)
            runs = results[entrant][name]
            line = f"  {entrant} {name}: {speed:.1f}, {min(run[kind] for run in runs):.1f}"
            line += f", {speed / best_peer(kind):.2f}x"
            if kind == "decode" and "read" in runs[0]:
                read, limit = (max(run[key] for run in runs) for key in ("read", "bandwidth"))
                line += f"; reads {read / 1e9:.1f} of {limit / 1e9:.1f} GB/s ({read / limit:.0%})"
            print(line, flush=True)
    return {f"{kind} {prompt}": {each: best(each, kind)[0] for each in entrants} for kind in kinds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("size")
    parser.add_argument("--ours", nargs="+", default=["lowbit"], help=our_runner.__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=["prefill", "decode"])
    parser.add_argument(
        "--skip", default="$^", help="leaves out each 'ROW PEER SETTING' it matches"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--avx2", action="store_true", help="PEERS must hold an AVX2 llama.cpp")
    parser.add_argument("--results", type=Path, help="a JSON file to update, for chart.py")
    arguments = parser.parse_args()
    if arguments.avx2:
        os.environ |= {"LOWBIT_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "OV_CPU_MAX_ISA": "AVX2"}
    torch.set_num_threads(arguments.threads)
    folder = arguments.peers / arguments.size
    ours = {f"ours {name}": {"": our_runner(folder, name)} for name in arguments.ours}
    peers = find_peers(arguments.peers, arguments.size, arguments.threads)
    print(f"{arguments.size}, {active_isa()}, {arguments.threads} threads")
    for row in arguments.rows:
        entrants = dict(ours)
        for peer, settings in peers.items():
            names = [n for n in settings if not re.search(arguments.skip, f"{row} {peer} {n}")]
            entrants |= {peer: {name: settings[name] for name in names}} if names else {}
        record(arguments.results, race(entrants, row, arguments.rounds))


if __name__ == "__main__":
    main()
