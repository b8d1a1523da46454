"""Total decode speed of several streams beside llama-batched-bench, in turns."""

import argparse
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from peers import run_llama_batched

import lowbit_llm
from lowbit_llm.batching.job import Job, Listener, plan_reply
from lowbit_llm.batching.scheduler import Scheduler

THREADS = 2
SETTINGS = [f"{kind}:{repack}" for kind in ("Q4_0", "Q4_K_M", "IQ4_XS") for repack in (0, 1)]


def ours(model: Any, streams: int, tokens: int) -> float:
    """As the peer does, it times decoding once all prompts are read."""
    scheduler = Scheduler(model, streams, None, streams * tokens)
    options = {"max_new_tokens": tokens, "eos_token_id": [], "lookahead": 0, "do_sample": False}
    jobs = []
    for prompt in torch.randint(1000, 9000, (streams, tokens)).tolist():
        decoding = plan_reply(model, prompt, options, [], scheduler.token_limit)
        jobs.append(Job(prompt, decoding, 0, Listener(), str))
        scheduler.submit(jobs[-1])
    while not all(job.completion.token_ids for job in jobs):
        scheduler.step()
    left, start = sum(tokens - len(job.completion.token_ids) for job in jobs), time.perf_counter()
    while scheduler.running:
        scheduler.step()
    return left / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("size")
    parser.add_argument("settings", nargs="*", default=SETTINGS, metavar="FILE:REPACK")
    parser.add_argument("--streams", nargs="+", type=int, default=[4, 16])
    parser.add_argument("--tokens", type=int, default=128, help="of each prompt and each reply")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    peers, size, tokens = arguments.peers, arguments.size, arguments.tokens
    torch.set_num_threads(THREADS)
    model = lowbit_llm.AutoModelForCausalLM.load_low_bit(peers / size / "lowbit")
    for streams in arguments.streams:
        speeds, settings = defaultdict(list), arguments.settings
        for _ in range(arguments.rounds):
            speeds["ours"].append(ours(model, streams, tokens))
            for setting in settings:
                kind, repack = setting.split(":")
                where = peers / "llama/bin", peers / size / f"{kind}.gguf"
                figures = run_llama_batched(*where, THREADS, int(repack), tokens, tokens, streams)
                speeds[setting].append(figures["decode"])
            settings = [max(settings, key=lambda each: max(speeds[each]))]
        for name, found in speeds.items():
            ratio = max(found) / max(speeds[settings[0]])
            print(f"{streams} streams, {name}: {max(found):.1f} ({min(found):.1f}), {ratio:.2f}x")


if __name__ == "__main__":
    main()
