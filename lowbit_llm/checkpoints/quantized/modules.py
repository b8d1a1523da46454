"""Quantizers turn some modules into Linear layers. This gives the weights back their stock form."""

import re
from collections import defaultdict
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from ...nn.sources import ExpertsSource, Source, TransposedSource
from .settings import Settings

_LLAMA4_EXPERT = re.compile(r"(.*\.feed_forward\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


def _turn_conv1d(state: dict[str, torch.Tensor], model: Any) -> None:
    """GPT-2's Conv1D holds [inputs, outputs]."""
    for name, module in model.base_model.named_modules():
        for key in (f"{name}.weight", f"{model.base_model_prefix}.{name}.weight"):
            if isinstance(module, Conv1D) and isinstance(state.get(key), Source):
                state[key] = TransposedSource.of(state[key])


def _stack_llama4_experts(state: dict[str, torch.Tensor]) -> None:
    """transformers stacks the experts of other families itself. An incomplete set stays apart."""
    names: dict[str, set[str]] = defaultdict(set)
    for match in filter(None, map(_LLAMA4_EXPERT.fullmatch, state)):
        names[match[1]].add(match[0])
    for owner, found in names.items():
        experts = [
            [f"{owner}.{index}.{x}_proj.weight" for x in ("gate", "up", "down")]
            for index in range(len(found) // 3)
        ]
        if found == {name for expert in experts for name in expert}:
            pieces = [[state.pop(name) for name in expert] for expert in experts]
            state[f"{owner}.gate_up_proj"] = ExpertsSource.of([each[:2] for each in pieces], True)
            state[f"{owner}.down_proj"] = ExpertsSource.of([each[2:] for each in pieces], True)


def restore_modules(state: dict[str, torch.Tensor], settings: Settings, empty_model: Any) -> None:
    if settings["quant_method"] in ("gptq", "awq", "auto-round", "bitsandbytes"):
        _turn_conv1d(state, empty_model)
    if empty_model.config.get_text_config().model_type == "llama4_text":
        _stack_llama4_experts(state)
