"""The time and resident memory of loading a model and running it. Linux only.

usage: python benchmarks/footprint.py MODEL [--save FOLDER] [--contexts 1024 8192 ...]
"""

import argparse
import re
import time
from pathlib import Path

import torch
import transformers

from lowbit_llm import AutoModelForCausalLM, explain


def resident_megabytes(field: str) -> float:
    return (
        int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--save", type=Path)
    parser.add_argument("--contexts", nargs="*", type=int, default=[16])
    arguments = parser.parse_args()
    assert transformers.LlamaForCausalLM  # imports the modelling code
    imports, start = resident_megabytes("VmRSS"), time.perf_counter()

    def report(stage: str) -> None:
        now, peak = (resident_megabytes(field) - imports for field in ("VmRSS", "VmHWM"))
        print(
            f"{stage}: {time.perf_counter() - start:.1f} s; {now:.0f} MB now, {peak:.0f} at most",
            flush=True,
        )

    model = AutoModelForCausalLM.from_pretrained(arguments.model, load_in_4bit=True)
    print(
        f"imports take {imports:.0f} MB, which is not counted; "
        f"weights {explain(model).nbytes / 1e6:.0f} MB"
    )
    report("loaded")
    if arguments.save:
        model.save_low_bit(arguments.save)
        report("saved")
    cache = transformers.DynamicCache()
    for context in arguments.contexts:
        ids = torch.randint(100, 1000, (1, context))
        model.generate(ids, past_key_values=cache, max_new_tokens=1)
        report(f"{context} tokens")


if __name__ == "__main__":
    main()
