"""Tells ChatGLM's generations apart. No field of the config separates the second from the third."""

import json
import re
from pathlib import Path
from typing import Any

from ..checkpoints.origin import find_file


def identify(source: str, options: dict[str, Any], config: dict[str, Any] | None = None) -> int:
    """2, 3 or 4, for a folder or hub name. `options` are those of `from_pretrained`."""

    def read(name: str) -> str:
        path = find_file(source, name, options) if source else None
        return Path(path).read_text(encoding="utf-8-sig") if path else ""

    config = json.loads(read("config.json") or "{}") if config is None else config
    if "position_encoding_2d" in config:
        raise ValueError(
            f"{source} is ChatGLM-6B, the first generation, whose architecture lowbit_llm does not "
            "run. Use ChatGLM2-6B or later."
        )
    stated = options.get("chatglm_generation") or config.get("chatglm_generation")
    tokenizer = {} if stated else json.loads(read("tokenizer_config.json") or "{}")
    if stated := stated or tokenizer.get("chatglm_generation"):
        if stated not in (2, 3, 4):
            raise ValueError(f"chatglm_generation must be 2, 3 or 4, not {stated!r}.")
        return int(stated)
    if tokenizer.get("tokenizer_class") == "ChatGLM4Tokenizer":
        return 4
    code = read("tokenization_chatglm.py")  # only searched
    if "<|user|>" in code or "<|user|>" in str(tokenizer.get("chat_template")):
        return 3
    if "[Round {" in code:
        return 2
    for name in (config.get("_name_or_path"), tokenizer.get("name_or_path"), Path(source).name):
        if match := re.search(r"chatglm[-_]?([23])(?!\d)|glm-?(4)(?!\d)", str(name).lower()):
            return int(match[1] or match[2])
    raise ValueError(
        f"Cannot tell whether {source} is ChatGLM2 or ChatGLM3, whose prompts differ. Add "
        '"chatglm_generation": 2 (or 3) to its config.json.'
    )
