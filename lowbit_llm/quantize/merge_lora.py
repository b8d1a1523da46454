"""merge_adapter(): folds a LoRA adapter into packed weights without losing quality."""

from typing import Any

from ..formats import find_format
from ..nn.packed_module import PackedModule


def merge_adapter(model: Any, low_bit: str = "int8") -> Any:
    """Returns the base model of a PeftModel, with its active adapters merged in, in place.

    PEFT's own `merge_and_unload` keeps each weight's format, and so rounds a second time in 4
    bits. Here the weights that are adapted become `low_bit`.
    """
    format = find_format(low_bit)
    if not hasattr(model, "merge_and_unload"):
        raise TypeError(f"merge_adapter takes a PeftModel, not a {type(model).__name__}.")
    for layer in model.modules():
        base = layer._modules.get("base_layer")
        if isinstance(base, PackedModule) and set(layer.active_adapters) & set(layer.r):
            base.weight.round_into(format)
    return model.merge_and_unload()
