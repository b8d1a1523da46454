"""BigDL's other top-level functions."""

import importlib
import sys
from typing import Any, NoReturn

_stock: dict[str, Any] = {}


def llm_patch(train: bool = False) -> None:
    """Makes transformers' Auto classes ours. `train` also patches PEFT's preparation."""
    ours = importlib.import_module("lowbit_llm.transformers")
    replacements = {f"transformers.{name}": getattr(ours, name) for name in ours.__all__}
    if train:
        qlora = importlib.import_module("lowbit_llm.transformers.qlora")
        replacements["peft.prepare_model_for_kbit_training"] = qlora.prepare_model_for_kbit_training
    for path, replacement in replacements.items():
        package, name = path.split(".")
        _stock.setdefault(path, getattr(sys.modules[package], name))
        setattr(sys.modules[package], name, replacement)


def llm_unpatch() -> None:
    while _stock:
        path, original = _stock.popitem()
        package, name = path.split(".")
        setattr(sys.modules[package], name, original)


def llm_convert(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "llm_convert wrote files for BigDL's ggml runner, which lowbit_llm does not have. "
        "Run `lowbit-llm convert MODEL FOLDER`, and open the folder with load_low_bit."
    )
