"""Where the time of each of race.py's rows goes. It needs Linux's perf.

usage: python benchmarks/account.py SAVED_MODEL prefill|decode|long ...
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable

import torch
import transformers
from peers import output_of

import lowbit_llm

# By the first pattern that matches "library symbol".
KINDS = {
    "multiplies": r"multiply|unpack_tile",
    "rounding inputs": r"round_input|GatedProjection",
    "attention": r"Attention|product_|exponentiate|append_head|rotate_head",
    "waiting": r"libgomp|Worker::(claim|finish)|sched_yield",
    "other native": r"liblowbit",
    "Python, torch, system": r"",
}
SECONDS = 4


def shares_of(run: Callable[[], object]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        record = f"perf record -q -e cpu-clock -F 1000 -p {os.getpid()} -o".split()
        with subprocess.Popen([*record, f"{folder}/data"]) as perf:
            time.sleep(0.5)
            end = time.perf_counter() + SECONDS
            while time.perf_counter() < end:
                run()
            perf.send_signal(signal.SIGINT)
        report = output_of("perf", "report", "-q", "--sort=dso,sym", "-i", f"{folder}/data")
    shares = Counter()
    for share, place in re.findall(r"([\d.]+)% (.*)", report):
        shares[next(kind for kind in KINDS if re.search(KINDS[kind], place))] += float(share)
    return ", ".join(f"{kind} {shares[kind] / shares.total():.0%}" for kind in KINDS)


def account(model: transformers.PreTrainedModel, row: str) -> None:
    ids = torch.randint(1000, 9000, (1, {"prefill": 512, "decode": 2, "long": 4096}[row]))
    cache = transformers.DynamicCache()

    def generate(keep: int, new: int) -> None:
        cache.crop(keep - cache.get_seq_length()) if keep else cache.reset()
        options = {"do_sample": False, "eos_token_id": None, "lookahead": 0}
        model.generate(ids, past_key_values=cache, max_new_tokens=new, **options)

    if row == "decode":
        generate(0, 2)
    else:
        print(f"prefill {ids.shape[1]}:", shares_of(lambda: generate(0, 2)), flush=True)
    if row != "prefill":
        decode = shares_of(lambda: generate(ids.shape[1] - 1, 64))
        print(f"decode after {ids.shape[1]}:", decode, flush=True)


if __name__ == "__main__":
    loaded = lowbit_llm.AutoModelForCausalLM.load_low_bit(sys.argv[1])
    loaded.generate(torch.tensor([[1]]), max_new_tokens=2)
    for name in sys.argv[2:]:
        account(loaded, name)
