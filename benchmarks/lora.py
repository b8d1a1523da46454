"""LoRA on a low-bit and on a float model, a process each, and decoding with an adapter.

usage: python benchmarks/lora.py MODEL TEXT_FILE int4|float32|bfloat16|decode
"""

import statistics
import sys
import time
from pathlib import Path
from typing import Any

import peft
import torch
from footprint import resident_megabytes

import lowbit_llm
from lowbit_llm.generation.timing import time_generate

STEPS, TOKENS = 12, 256


def with_adapter(model: Any) -> Any:
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, config)


def decode(name: str) -> None:
    plain, adapted = (
        lowbit_llm.AutoModelForCausalLM.from_pretrained(name, load_in_4bit=True) for _ in range(2)
    )
    adapted = with_adapter(adapted).eval()
    pairs = [[time_generate(each, 1, 64)["decode"] for each in (plain, adapted)] for _ in range(15)]
    low, middle, high = statistics.quantiles(second / first for first, second in pairs)
    print(f"An adapter of rank 16 keeps {middle:.0%} (quartiles {low:.0%}, {high:.0%})")


def train(name: str, text: str, kind: str) -> None:
    ids = lowbit_llm.AutoTokenizer.from_pretrained(name).encode(text[:40000], verbose=False)
    *batches, unseen = torch.tensor(ids[: (STEPS + 1) * TOKENS]).view(-1, 1, TOKENS)
    imports = resident_megabytes("VmRSS")
    options = {"load_in_low_bit": kind} if kind == "int4" else {"dtype": kind}
    model = with_adapter(lowbit_llm.AutoModelForCausalLM.from_pretrained(name, **options))
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-4)

    @torch.no_grad()
    def unseen_loss() -> float:
        return model.eval()(unseen, labels=unseen).loss.item()

    before, seconds = unseen_loss(), []
    for batch in batches:
        start = time.perf_counter()
        model.train()(batch, labels=batch).loss.backward()
        optimizer.step(), optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    print(
        f"{kind}: loss {before:.3f} to {unseen_loss():.3f}, {statistics.median(seconds):.2f} "
        f"s per step, {resident_megabytes('VmHWM') - imports:.0f} MB at most"
    )
    if kind == "int4":
        model = lowbit_llm.merge_adapter(model)
        print(f"merged into int8: {unseen_loss():.3f}")


if __name__ == "__main__":
    name, file, kind = sys.argv[1:]
    decode(name) if kind == "decode" else train(name, Path(file).read_text(encoding="utf-8"), kind)
