"""Long and varied calibration text, written by the model itself."""

from typing import Any

import torch
from jinja2 import TemplateError
from transformers.utils import logging

# Half are asked in the chat template; the others are begun as plain text.
_REQUESTS = (
    "Explain in detail how vaccines train the immune system.",
    "Write a Python class for a least-recently-used cache, with comments and tests.",
    "请详细介绍一下长江，以及它对沿岸城市的影响。",
    "A tank holds 480 litres and leaks 12 litres an hour. A pump adds 7 litres an hour. When is it "
    "half empty? Work step by step, then set and solve a harder problem.",
    "Write a short story about two sisters who repair clocks.",
    "Compare renting and buying a home, as a table and then in prose.",
    "Write a C function that parses a date, and a shell script that tests it.",
    "Plan a week of cheap dinners, with quantities and a shopping list in JSON.",
    "Raconte l'histoire de l'imprimerie, puis résume-la en espagnol et en allemand.",
    "Prove that the square root of 2 is irrational, and then solve 3x^2 - 5x - 2 = 0.",
    "I can't sleep before exams. What should I do? Please be thorough.",
    "用中文写一封信，向朋友解释你为什么决定学习编程。",
)
_OPENINGS = (
    "The Battle of",
    'import os\nimport re\nimport sys\n\n\nclass Parser:\n    """',
    "在过去的十年里，",
    "Abstract. We study",
    "Chapter 3\n\nIt was nearly midnight when",
    "The album was released in",
    "// Returns the number of",
    "The city council voted on Tuesday to",
    "This species is found in",
    "Problem 7. A farmer has",
    "She was born in 19",
    "## Installation\n\nTo",
)


def _prompt(tokenizer: Any, number: int) -> list[int]:
    if number % 2 == 0:
        request = _REQUESTS[number // 2 % len(_REQUESTS)]
        if getattr(tokenizer, "chat_template", None):
            try:
                messages = [{"role": "user", "content": request}]
                ids = tokenizer.apply_chat_template(
                    messages, add_generation_prompt=True, return_dict=True
                )
                return list(ids["input_ids"])
            except TemplateError:
                pass  # A template made for other roles or contents: the bare text serves too.
        return list(tokenizer(text=f"{request}\n\n")["input_ids"])
    return list(tokenizer(text=_OPENINGS[number // 2 % len(_OPENINGS)])["input_ids"])


class _Progress:
    """A streamer."""

    def __init__(self, bar: Any) -> None:
        self._bar = bar

    def put(self, tokens: torch.Tensor) -> None:
        self._bar.update(len(tokens) if tokens.dim() == 1 else 0)

    def end(self) -> None: ...


def write_windows(
    model: Any, tokenizer: Any, count: int, size: int, batch: int = 16
) -> torch.Tensor:
    """[count, size] token ids. The same model writes the same text every time."""
    prompts = [_prompt(tokenizer, number)[: size // 2] for number in range(count)]
    stops = model.generation_config.eos_token_id
    windows = []
    with (
        torch.random.fork_rng(),
        logging.tqdm(total=count * size, desc="Writing calibration text") as bar,
    ):
        torch.manual_seed(0)
        for first in range(0, count, batch):
            rows = prompts[first : first + batch]
            width, shortest = max(map(len, rows)), min(map(len, rows))
            ids = torch.tensor([[0] * (width - len(row)) + row for row in rows])
            mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
            written = model.generate(
                ids,
                attention_mask=mask,
                streamer=_Progress(bar),
                do_sample=True,
                temperature=1.0,
                top_k=200,
                top_p=1.0,
                num_beams=1,
                max_new_tokens=size - shortest,
                # Early ends would leave the model to write on after them.
                min_new_tokens=size - shortest if stops else None,
                pad_token_id=0,
            )
            bar.update(shortest * len(rows))
            windows += [
                line[width - len(row) :][:size] for line, row in zip(written, rows, strict=True)
            ]
    return torch.stack(windows)
