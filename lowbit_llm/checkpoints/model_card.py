"""The README.md of a saved model."""

import os
import re
from pathlib import Path
from typing import Any

from .classes import auto_class_name

MARK = "<!-- Written by lowbit_llm. A save replaces this file unless this line is removed. -->"
_CARD = """---
library_name: lowbit_llm
tags:
- lowbit_llm
{base}---
{mark}

# A {kind} in {format}

Its weights are packed by lowbit_llm, so it opens only where that package is installed. In a clone
of lowbit_llm, run `pip install .`, and then:

```python
from lowbit_llm import {auto_class}

model = {auto_class}.from_pretrained("THIS_FOLDER_OR_REPOSITORY")
```

`lowbit-llm chat THIS_FOLDER_OR_REPOSITORY` chats with it in a terminal, if it is a chat model.
`lowbit-llm export` writes it in float or as a GGUF file, for other programs.
The licence of the original model applies.
"""


def write_model_card(model: Any, staging: Path, folder: Path) -> None:
    """`folder` is where the save will lie. A README.md of the user's stays as it is."""
    old = folder / "README.md"
    if old.exists() and MARK.encode() not in old.read_bytes():
        return
    auto_class = auto_class_name(model.config.model_type, [type(model).__name__]) or "AutoModel"
    name = str(model.name_or_path)
    is_hub_name = re.fullmatch(r"[\w.-]+/[\w.-]+", name) and not os.path.exists(name)
    base = f"base_model: {name}\nbase_model_relation: quantized\n" if is_hub_name else ""
    format = getattr(getattr(model.config, "quantization_config", None), "format", None)
    fields = {"kind": type(model).__name__, "format": format or "low bits", "base": base}
    (staging / old.name).write_text(
        _CARD.format(mark=MARK, auto_class=auto_class, **fields), "utf-8"
    )
