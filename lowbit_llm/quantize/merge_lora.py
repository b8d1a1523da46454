"""merge_adapter(): folds a LoRA adapter into packed weights without losing quality."""

from collections import Counter
from typing import Any

from torch import nn

from ..formats import find_format
from ..nn.packed_module import PackedModule
from ..private_names import forget_weight_conversions, has_loaded_adapter, set_loaded_adapter
from .peft_layers import AdaptsPackedExperts


def _merge_and_unwrap(module: nn.Module) -> None:
    for name, child in list(module.named_children()):
        wrapper: Any = child
        if hasattr(wrapper, "unload_and_optionally_merge_module"):
            setattr(module, name, wrapper.unload_and_optionally_merge_module(True, True, None))
        elif "base_layer" in child._modules:
            wrapper.merge(safe_merge=True)
            setattr(module, name, wrapper.get_base_layer())
        else:
            _merge_and_unwrap(child)


def merge_adapter(model: Any, low_bit: str = "int8") -> Any:
    """Merges the active adapters in place, and returns the model without its PEFT layers.

    It takes a PeftModel, or a model with an adapter from `load_adapter`. PEFT's own
    `merge_and_unload` keeps each weight's format, and so rounds a second time in 4 bits. Here the
    packed weights that are adapted become `low_bit`.
    """
    format, is_peft_model = find_format(low_bit), hasattr(model, "merge_and_unload")
    if not is_peft_model and not has_loaded_adapter(model):
        raise TypeError(
            f"This {type(model).__name__} has no adapter. merge_adapter takes a PeftModel, or a "
            "model after load_adapter."
        )
    uses = Counter(each for module in model.modules() for each in module.parameters(False))
    for layer in model.modules():
        base = layer._modules.get("base_layer")
        if base is None or not set(layer.active_adapters) & set(getattr(layer, "r", ())):
            continue
        if isinstance(layer, AdaptsPackedExperts):
            layer.round_into(format)
        elif isinstance(base, PackedModule):
            base.weight.round_into(format)
        elif isinstance(base, nn.Linear | nn.Embedding) and uses[base.weight] > 1:
            # The change belongs to one of the modules that are tied.
            base.weight = nn.Parameter(base.weight.clone(), requires_grad=False)
    if is_peft_model:
        return model.merge_and_unload()
    _merge_and_unwrap(model)
    set_loaded_adapter(model, False)
    forget_weight_conversions(model)  # which are now those of the adapter's file
    del model.peft_config
    return model
