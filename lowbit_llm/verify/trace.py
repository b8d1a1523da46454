"""What goes into and comes out of each layer in a run.

A layer can be given another run's input in place of its own. Its output then shows its own error
alone, and not what earlier layers passed on.
"""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ..nn.cache_argument import cache_argument_of


def find_stages(model: Any) -> dict[str, nn.Module]:
    """The decoder's layers, by name."""
    decoder = model.get_decoder()
    stacks = [child for child in decoder.modules() if isinstance(child, nn.ModuleList)]
    if not stacks:
        raise ValueError(f"{type(model).__name__} has no list of layers that verify could follow.")
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    layers = set(next((stack for stack in stacks if len(stack) == count), stacks[0]))
    return {name: module for name, module in model.named_modules() if module in layers}


def last_logits_only(model: Any, count: int) -> dict[str, int]:
    """An argument for the model's forward, if it takes it. A long text's logits take gigabytes."""
    takes_it = "logits_to_keep" in inspect.signature(model.forward).parameters
    return {"logits_to_keep": max(1, count)} if takes_it else {}


@dataclass
class Trace:
    """Tensors are [batch, tokens, size]."""

    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    logits: torch.Tensor


@torch.no_grad()
def trace(
    model: Any,
    ids: torch.Tensor,
    chunks: Sequence[int] | None = None,
    cache: Any = None,
    forced: Trace | None = None,
    first_logits: int = 0,
) -> Trace:
    """Feeds `ids` in chunks through a cache or, without either, whole and uncached.

    With `forced`, every layer and the head start from that trace's states. Inputs are recorded as
    they were before that. Logits start at the position `first_logits`.
    """
    layers = list(find_stages(model).values())
    inputs: list[list[torch.Tensor]] = [[] for _ in layers]
    outputs: list[list[torch.Tensor]] = [[] for _ in layers]
    span, logits = slice(0, 0), []

    def before(index: int, layer: nn.Module, args: Any, kwargs: Any) -> Any:
        if forced is None or index == 0:
            inputs[index].append(args[0] if args else kwargs["hidden_states"])
        if forced is None:
            return None
        given = forced.inputs[index][:, span].clone()
        return ((given, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": given})

    def after(index: int, layer: nn.Module, args: Any, output: Any) -> Any:
        is_bare = isinstance(output, torch.Tensor)
        outputs[index].append(output if is_bare else output[0])
        if forced is None or index < len(layers) - 1:
            return None
        given = forced.outputs[index][:, span].clone()
        return given if is_bare else (given, *output[1:])

    cache_argument = cache_argument_of(type(model).forward)
    use_cache = chunks is not None or cache is not None
    with ExitStack() as hooks:
        for index, layer in enumerate(layers):
            hooks.enter_context(
                layer.register_forward_pre_hook(partial(before, index), with_kwargs=True)
            )
            hooks.enter_context(layer.register_forward_hook(partial(after, index)))
        for size in chunks or [ids.shape[1]]:
            span = slice(span.stop, span.stop + size)
            count = max(0, span.stop - max(span.start, first_logits))
            options = {cache_argument: cache, **last_logits_only(model, count)}
            if model.config.model_type == "bamba":  # its own forward counts each chunk from zero
                options["position_ids"] = torch.arange(span.start, span.stop, device=ids.device)[
                    None
                ]
            output = model(ids[:, span], use_cache=use_cache, **options)
            logits.append(output.logits[:, output.logits.shape[1] - count :])
            cache = output.get(cache_argument)

    def joined(parts: list[torch.Tensor]) -> torch.Tensor:
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    return Trace([joined(p) for p in inputs if p], list(map(joined, outputs)), joined(logits))
