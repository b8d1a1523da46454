"""Gives bits to the weights that need them most."""

import heapq
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from ..formats import FORMATS, PackedWeight
from ..kernels import matrix as kernels
from ..nn.layers import LowBitConv1D, LowBitLinear
from ..nn.packed_module import HoldsPacked
from .weight import Weight

# The mean squared error of each format on Gaussian weights, which rotation makes of all.
_LADDER = {"int2": 0.106, "int3": 0.0275, "int4": 0.0066, "int5": 0.0021, "int6": 0.0005}


def _row_power(weight: PackedWeight) -> torch.Tensor:
    """The mean square of each row, as it is rounded."""
    input_scale, matrix = weight.input_scale[: weight.columns], weight.to_struct()
    slabs = torch.arange(weight.rows).split(max(1, (1 << 20) // weight.columns))
    return torch.cat(
        [(kernels.decode_rows(matrix, rows) / input_scale).square().mean(1) for rows in slabs]
    )


def _sampled_loss(draft: Any, output: Any) -> torch.Tensor:
    """Its gradient's variance is the curvature of KL or, without logits, of squared error."""
    if draft.can_generate() and "logits" in output:
        logits = output.logits.flatten(0, -2)
        tokens = torch.multinomial(logits.detach().softmax(-1), 1)[:, 0]
        return nn.functional.cross_entropy(logits, tokens, reduction="sum")
    return (output[0] * torch.randn_like(output[0])).sum()  # type: ignore[no-any-return]


def measure_sensitivity(draft: Any, calls: Iterable[dict[str, torch.Tensor]]) -> Counter[str]:
    """For each packed module of a converted model, the loss per unit of relative squared error.

    A small random error in an output costs its variance times the squared gradient there.
    """
    costs: Counter[str] = Counter()
    leaves: list[torch.Tensor] = []
    row_power = cache(_row_power)

    def watch(name: str, module: nn.Module, args: Any, output: torch.Tensor) -> torch.Tensor:
        rows: torch.Tensor | float = 1.0
        if isinstance(module, LowBitLinear | LowBitConv1D) and args:
            weight = module.parsed()
            scaled = args[0].detach() * weight.input_scale[: weight.columns]
            energy, rows = scaled.square().sum(-1), row_power(weight)
        else:  # an embedding or experts: the error is in proportion to the output
            energy = output.detach().square().mean(-1)

        def add(gradient: torch.Tensor) -> None:
            costs[name] += float(((gradient.square() * rows).sum(-1) * energy).nansum())  # type: ignore[assignment]

        if not output.requires_grad:
            leaves.append(output.requires_grad_())
            output = output.clone()  # models change their embeddings in place
        output.register_hook(add)
        return output

    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.random.fork_rng())
        torch.manual_seed(0)
        for name, module in draft.named_modules():
            if isinstance(module, HoldsPacked):
                stack.enter_context(module.register_forward_hook(partial(watch, name)))
        for inputs in calls:
            torch.autograd.grad(_sampled_loss(draft, draft(**inputs)), leaves, allow_unused=True)
            leaves.clear()
    return costs


def least_bytes(weights: list[Weight]) -> int:
    return sum(w.packed_bytes(w.format if w.is_pinned else FORMATS["int2"]) for w in weights)


def fit_formats(weights: list[Weight], sensitivity: dict[Weight, float], budget: int) -> None:
    """From 2 bits up, gives a bit to whichever weight gains most per byte, while any fits."""
    formats, errors = [FORMATS[name] for name in _LADDER], list(_LADDER.values())
    steps: list[tuple[float, int, int, int]] = []

    def offer(index: int, rung: int) -> None:
        weight = weights[index]
        weight.format, weight.is_pinned = formats[rung], True
        if rung + 1 < len(formats):
            size = weight.packed_bytes(formats[rung + 1]) - weight.packed_bytes(formats[rung])
            gain = sensitivity[weight] * (errors[rung] - errors[rung + 1])
            heapq.heappush(steps, (-gain / size, index, rung + 1, size))

    left = budget - least_bytes(weights)
    for index in [index for index, weight in enumerate(weights) if not weight.is_pinned]:
        offer(index, 0)
    while steps:
        _, index, rung, size = heapq.heappop(steps)
        if size <= left:
            left -= size
            offer(index, rung)
