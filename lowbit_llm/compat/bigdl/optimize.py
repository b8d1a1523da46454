"""Converting a loaded model, and loading a save into a model that was built empty."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate import init_empty_weights
from transformers import PreTrainedModel

from lowbit_llm.checkpoints.foreign import stored_quantization
from lowbit_llm.checkpoints.origin import Origin
from lowbit_llm.checkpoints.plain_module import load_module
from lowbit_llm.compat.loaders import optimize_model
from lowbit_llm.loading.equip import equip
from lowbit_llm.nn.extend import stock_class
from lowbit_llm.quantize.config import METHOD

__all__ = ["load_low_bit", "low_memory_init", "optimize_model"]


def _build_from_config(cls: Any, name: Any, *args: Any, config: Any = None, **kwargs: Any) -> Any:
    """As in `from_pretrained`, arguments such as `num_labels` change the config."""
    options = {key: value for key, value in kwargs.items() if key not in ("dtype", "torch_dtype")}
    return cls(config or cls.config_class.from_pretrained(name, **options), *args)


@contextmanager
def low_memory_init() -> Iterator[None]:
    """Inside, modules get no memory for their weights, and `from_pretrained` reads none."""
    stock = vars(PreTrainedModel)["from_pretrained"]
    PreTrainedModel.from_pretrained = classmethod(_build_from_config)
    try:
        with init_empty_weights():
            yield
    finally:
        PreTrainedModel.from_pretrained = stock


def load_low_bit(model: Any, model_path: str | os.PathLike[str]) -> Any:
    """Fills `model`, in place, from what `save_low_bit` wrote, and returns it."""
    if not isinstance(model, PreTrainedModel):
        load_module(model, Path(model_path))
        equip(model, Origin(""), optimize=True, kv_cache=None)
        return model
    if stored_quantization(model_path).get("quant_method") != METHOD:
        raise ValueError(
            f"{model_path} was not saved by lowbit_llm. An Auto class's load_low_bit opens "
            "BigDL's own saves, and its from_pretrained opens float models."
        )
    kind: Any = stock_class(model)
    loaded = kind.from_pretrained(model_path)
    model.__class__, model.__dict__ = type(loaded), vars(loaded)
    return model
