"""Writes the table in docs/models.md from the code.

usage: python scripts/model_table.py
"""

from pathlib import Path

import transformers

from lowbit_llm.checkpoints.gguf.architectures import model_types
from lowbit_llm.models import family_names, find_family
from lowbit_llm.models.vision_wrappers import VISION_WRAPPERS

PAGE = Path(__file__).parents[1] / "docs/models.md"
HEADER = "| Models | `model_type` | GGUF | Images |\n|---|---|---|---|\n"
# The text model that a wrapper has by default is not its only one.
OTHER_TEXT_MODELS = {"ministral3", "mistral4"}


def table() -> str:
    configs = (transformers.AutoConfig.for_model(name) for name in VISION_WRAPPERS)
    with_images = {config.get_text_config().model_type for config in configs} | OTHER_TEXT_MODELS
    rows = []
    for name in family_names():
        marks = ("yes" if name in group else "" for group in (model_types(), with_images))
        rows.append(f"| {find_family(name).known_as} | `{name}` | {' | '.join(marks)} |\n")
    return HEADER + "".join(sorted(rows, key=str.lower))


def page() -> str:
    return PAGE.read_text("utf-8").partition(HEADER)[0] + table()


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
