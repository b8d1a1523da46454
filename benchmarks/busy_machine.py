"""Decode speed beside busy processes, with the default thread count and with fixed ones.

usage: python benchmarks/busy_machine.py SAVED_MODEL [BUSY_PROCESSES]
"""

import subprocess
import sys
from collections import defaultdict
from statistics import median
from unittest.mock import patch

import torch

import lowbit_llm
from lowbit_llm.generation.timing import time_generate
from lowbit_llm.kernels import threads

ROUNDS, TOKENS = 7, 128


def main() -> None:
    model = lowbit_llm.AutoModelForCausalLM.load_low_bit(sys.argv[1])
    cores, count = threads.usable_cores(), int(sys.argv[2]) if sys.argv[2:] else 1
    settings = {"default": cores, "1 thread": 1, f"{cores} threads": cores}
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    speeds = defaultdict(list)
    try:
        time_generate(model, 1, TOKENS)
        for _ in range(ROUNDS):
            for name, thread_count in settings.items():
                torch.set_num_threads(thread_count)
                with patch.object(threads, "_IS_TORCHS_GUESS", name == "default"):
                    speeds[name].append(time_generate(model, 1, TOKENS)["decode"])
    finally:
        for process in busy:
            process.kill()
    for name, found in speeds.items():
        ratios = [each / one for each, one in zip(found, speeds["1 thread"], strict=True)]
        print(f"{name}: {median(found):.1f} tokens/s, {median(ratios):.0%} of one thread's")


if __name__ == "__main__":
    main()
