"""How far a conversion has moved a model's predictions, on a text that calibration has not seen."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..kernels.memory import evict, is_file_backed
from .calibration import call_inputs, own_window
from .interception import evaluating, replacing_forwards
from .weight import Weight

SAMPLE_TEXT = Path(__file__).with_name("sample.txt")
_TOKENS, _SLAB_TOKENS, _SLAB_ELEMENTS = 512, 128, 1 << 24


def divergences(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    """KL of each position, in nats, from logits [tokens, vocabulary]."""
    parts = []
    for original, ours in zip(
        expected.split(_SLAB_TOKENS), actual.split(_SLAB_TOKENS), strict=True
    ):
        original = original.log_softmax(-1)
        parts.append((original.exp() * (original - ours.log_softmax(-1))).sum(-1))
    return torch.cat(parts)


def _forward_in_float32(evicts: bool, module: Any, *args: Any, **kwargs: Any) -> Any:
    """For a module whose weights are still in the checkpoint's dtype, and perhaps in its file."""
    stored = dict(module._parameters)
    try:
        if isinstance(module, nn.Embedding):
            return type(module).forward(module, *args, **kwargs).float()
        if type(module) is nn.Linear:
            slabs = module.weight.split(max(1, _SLAB_ELEMENTS // module.in_features))
            output = torch.cat([F.linear(args[0], slab.float()) for slab in slabs], dim=-1)
            return output if module.bias is None else output + module.bias
        module._parameters.update({n: p.float() for n, p in stored.items() if p is not None})
        return type(module).forward(module, *args, **kwargs)
    finally:
        module._parameters.update(stored)
        for parameter in stored.values() if evicts else ():
            if type(parameter) is nn.Parameter and is_file_backed(parameter.data):
                evict(parameter.data)


class Divergence:
    """It is made before the weights are packed, and asked afterwards."""

    def __init__(self, model: Any, weights: list[Weight], tokenizer: Any, evicts: bool) -> None:
        ids = tokenizer(text=SAMPLE_TEXT.read_text("utf-8"), verbose=False)["input_ids"]
        self._model = model
        self._inputs = call_inputs(model, torch.tensor([ids[: own_window(model, _TOKENS)]]))
        modules = (module for weight in weights for module in weight.modules)
        with evaluating(model), replacing_forwards(modules, partial(_forward_in_float32, evicts)):
            self._expected = model(**self._inputs).logits[0]

    def mean(self) -> float:
        with evaluating(self._model):
            logits = self._model(**self._inputs).logits[0]
        return float(divergences(self._expected, logits).mean())
