"""Whether a model is still the one that its config describes, which is what a load will build."""

import copy
from typing import Any

import torch

from ..nn.extend import stock_class
from ..nn.mapped_table import mapped_tables
from ..nn.packed_module import PackedModule


def _difference(model: Any, rebuilt: Any) -> str | None:
    ours = dict(model.named_parameters(remove_duplicate=False))
    for name in mapped_tables(model):
        ours[f"{name}.weight"] = model.get_submodule(name).weight
    expected = dict(rebuilt.named_parameters(remove_duplicate=False))
    for name, parameter in expected.items():
        if name not in ours:
            if "pooler." in name:  # an argument of the constructor leaves it out
                continue
            return f"it has no {name}"
        owner, _, attribute = name.rpartition(".")
        module, found = model.get_submodule(owner), ours[name]
        if isinstance(module, PackedModule) and attribute == "weight":
            found = module.weight
        if found.is_floating_point() and found.shape != parameter.shape:
            return f"{name} has shape {tuple(found.shape)}, not {tuple(parameter.shape)}"
    extra = [name for name, p in ours.items() if p.dtype == torch.int8 and name not in expected]
    return f"there is no place for {extra[0]}" if extra else None


def require_described_by_config(model: Any) -> None:
    try:
        with torch.device("meta"):
            rebuilt = stock_class(model)(copy.deepcopy(model.config))
    except (TypeError, RuntimeError):  # it takes further arguments, or needs values to be built
        return
    if difference := _difference(model, rebuilt):
        raise ValueError(
            f"This model differs from what its config describes, so its save would not load: "
            f"{difference}. Update model.config to match, or put the original modules back."
        )


def untie_if_apart(model: Any) -> None:
    """Fine-tuning can give the head weights of its own, which a tied config would lose."""
    head = model.get_output_embeddings()
    if head is None or not getattr(model.config.get_text_config(), "tie_word_embeddings", False):
        return
    names = {module: name for name, module in model.named_modules()}
    is_listed = f"{names.get(head)}.weight" in model.all_tied_weights_keys
    if is_listed and head.weight is not model.get_input_embeddings().weight:
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False
        del model.all_tied_weights_keys[f"{names[head]}.weight"]
