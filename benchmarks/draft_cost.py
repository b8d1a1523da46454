"""The time of a step that checks drafted tokens, beside a step of one token, in turns.

usage: python benchmarks/draft_cost.py SAVED_MODEL
"""

import sys
import time
from collections import defaultdict
from statistics import median

import torch

import lowbit_llm
from lowbit_llm.generation.caches import growing_cache
from lowbit_llm.generation.runner import Piece, runner_for
from lowbit_llm.nn.cache import batch_of

PROMPT_TOKENS, ROUNDS, STEPS = 128, 9, (1, 2, 3, 4, 5, 8)


@torch.no_grad()
def main() -> None:
    model = lowbit_llm.AutoModelForCausalLM.load_low_bit(sys.argv[1], optimize_model="require")
    cache = growing_cache(model)
    runner = runner_for(model, cache)
    batch_of(cache).require_batch(1)
    state = batch_of(cache).rows[0]

    def step(count: int, keep: int) -> float:
        """All drafts stay accepted, which leaves the next step the most to replay."""
        tokens, start = torch.randint(1000, 9000, (count,)).tolist(), time.perf_counter()
        runner.step([Piece(cache, state, tokens, keep, keep - 1, state.length + count)])
        return time.perf_counter() - start

    step(PROMPT_TOKENS, 1)
    seconds = defaultdict(list)
    for _ in range(ROUNDS):
        for count in STEPS:
            step(count, count)
            seconds[count].append(step(count, count))
    for count, found in seconds.items():
        ratio = median(found) / median(seconds[1])
        print(f"{count - 1} drafts: {median(found) * 1000:.1f} ms, {ratio:.2f}x")


if __name__ == "__main__":
    main()
