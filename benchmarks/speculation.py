"""Tokens per second with and without drafts, in close pairs.

usage: python benchmarks/speculation.py SAVED_MODEL SAVED_DRAFT_MODEL TEXT_FILE [TASK ...]
"""

import inspect
import re
import statistics
import sys
import textwrap
from pathlib import Path
from typing import Any

import lowbit_llm

ROUNDS, TOKENS = 3, 128


def main() -> None:
    model, draft = map(lowbit_llm.AutoModelForCausalLM.load_low_bit, sys.argv[1:3])
    tokenizer = lowbit_llm.AutoTokenizer.from_pretrained(sys.argv[1])
    text = max(Path(sys.argv[3]).read_text(encoding="utf-8")[:6000].splitlines(), key=len)[:900]
    clean = re.sub(r" (?=[,.)])|(?<=\() |<unk> ", "", text)
    code = inspect.getsource(textwrap.indent)
    tasks = {
        "editing": f"Rename `prefix` to `margin` here, and give the whole function.\n\n{code}",
        "quoting": f"Repeat this text word for word.\n\n{clean}",
        # WikiText has spaces around its punctuation, which the model removes every few tokens.
        "quoting with corrections": f"Repeat this text word for word.\n\n{text}",
        "chat, advice": "How should I prepare for a long bicycle trip?",
        "chat, story": "Write a story about a lighthouse keeper.",
    }
    drafters = {"none": {"lookahead": 0}, "lookup": {}, "draft model": {"assistant_model": draft}}

    def run(task: str, options: dict[str, Any]) -> tuple[str, Any]:
        chat = lowbit_llm.Chat(model, tokenizer, max_new_tokens=TOKENS, do_sample=False, **options)
        return chat.send(task), chat.stats[0]

    for name in sys.argv[4:] or tasks:
        task = tasks[name]
        rounds = [{key: run(task, each) for key, each in drafters.items()} for _ in range(ROUNDS)]
        assert len({reply for each in rounds for reply, _ in each.values()}) == 1
        for key in drafters:
            speeds = [each[key][1].tokens_per_second for each in rounds]
            gains = [
                s / e["none"][1].tokens_per_second for s, e in zip(speeds, rounds, strict=True)
            ]
            print(
                f"{name}, {key}: {max(speeds):.1f} tokens/s, {statistics.median(gains):.2f}x "
                f"({min(gains):.2f} to {max(gains):.2f}), "
                f"{rounds[-1][key][1].speculation.acceptance_length:.2f} per pass",
                flush=True,
            )


if __name__ == "__main__":
    main()
