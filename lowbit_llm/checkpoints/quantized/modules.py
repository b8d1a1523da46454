"""Quantizers turn some modules into Linear layers. This gives the weights back their stock form."""

import re
from collections import defaultdict
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from ...nn.sources import ExpertsSource, Source, TransposedSource
from .settings import Settings

# Released with stacks of experts, so transformers does not stack them. True if they are transposed.
_STACKED_FAMILIES = {"llama4_text": True, "gemma4_text": False, "mistral4": False}
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


def _turn_conv1d(state: dict[str, torch.Tensor], model: Any) -> None:
    """GPT-2's Conv1D holds [inputs, outputs]."""
    for name, module in model.base_model.named_modules():
        for key in (f"{name}.weight", f"{model.base_model_prefix}.{name}.weight"):
            if isinstance(module, Conv1D) and isinstance(state.get(key), Source):
                state[key] = TransposedSource.of(state[key])


def _stack_experts(state: dict[str, torch.Tensor], transposed: bool) -> None:
    """An incomplete set stays apart."""
    names: dict[str, set[str]] = defaultdict(set)
    for match in filter(None, map(_EXPERT.fullmatch, state)):
        names[match[1]].add(match[0])
    for owner, found in names.items():
        experts = [
            [f"{owner}.{index}.{x}_proj.weight" for x in ("gate", "up", "down")]
            for index in range(len(found) // 3)
        ]
        if found == {name for expert in experts for name in expert}:
            pieces = [[state.pop(name) for name in expert] for expert in experts]
            for stack, own in (("gate_up_proj", slice(2)), ("down_proj", slice(2, 3))):
                state[f"{owner}.{stack}"] = ExpertsSource.of([e[own] for e in pieces], transposed)


def restore_modules(state: dict[str, torch.Tensor], settings: Settings, empty_model: Any) -> None:
    if settings["quant_method"] in ("gptq", "awq", "auto-round", "bitsandbytes"):
        _turn_conv1d(state, empty_model)
    if (family := empty_model.config.get_text_config().model_type) in _STACKED_FAMILIES:
        _stack_experts(state, _STACKED_FAMILIES[family])
