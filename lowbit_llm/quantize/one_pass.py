"""Packs each weight when the calibration text first reaches it.

So only the layer at hand is ever resident in float, and later layers see the inputs that they will
really get.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.utils import logging

from ..kernels.memory import releaser
from ..nn.sources import Source
from ..nn.stacks import DOWN, has_common_form, stack_layouts
from .feedback import feedback_coefficients
from .rounding import choose_input_scale, pack
from .selection import promoted
from .weight import Weight

# A few layers get a token, usually the first, whose input is this many times the usual energy. What
# they write steers attention in all later layers, so they are worth 6 bits.
_SPIKE_RATIO = 100.0
_TOKENS_PER_EXPERT = 64


class _NothingLeft(Exception):
    """Ends the calibration call before it computes logits."""


def _is_out_of_sight(weight: Weight) -> bool:
    """Whether its input arises inside a forward that is not ours, where it cannot be watched."""
    module = weight.modules[0]
    if not weight.is_stack or has_common_form(module):
        return False
    return not stack_layouts(module)[weight.attribute].takes_input


class OnePass:
    def __init__(self, weights: list[Weight], owns_sources: bool, feeds_back: bool = False) -> None:
        """With `owns_sources`, the float weights are unmodified views of a file, or ours alone."""
        self._owns_sources, self._feeds_back = owns_sources, feeds_back
        self._pending = dict.fromkeys(weights)
        self._of_module = defaultdict[nn.Module, list[Weight]](list)
        self._siblings = defaultdict[str, list[Weight]](list)
        for weight in weights:
            self._siblings[weight.input_name].append(weight)
            for module in weight.modules:
                self._of_module[module].append(weight)
        self._is_packing = False

    def run(self, model: Any, inputs: dict[str, torch.Tensor] | None) -> None:
        """Weights that the inputs do not reach are rounded by their own statistics."""
        with logging.tqdm(
            total=len(self._pending), desc="Converting to low bits"
        ) as self._progress:
            for weight in list(filter(_is_out_of_sight, self._pending)):
                self._convert(weight, None)
            if inputs is not None and self._pending:
                self._calibrate(model, inputs)
            while self._pending:
                self._convert(next(iter(self._pending)), None)

    def _convert(self, weight: Weight, inputs: torch.Tensor | None) -> None:
        """Packs the weight and its siblings. `inputs` is [tokens, columns], if any were seen."""
        self._is_packing = True
        input_power, spikes = None, False
        if inputs is not None:
            inputs = inputs.float()
            energy = torch.linalg.vector_norm(inputs, dim=1).square()
            if energy.isfinite().all() and energy.any():
                input_power = torch.stack(
                    [slab.square().sum(0) for slab in inputs.split(1024)]
                ).sum(0) / len(inputs)
                spikes = bool(energy.max() > _SPIKE_RATIO * energy.median()) and not weight.is_stack
        for rotated in (True, False):
            siblings = [
                each for each in self._siblings[weight.input_name] if each.format.rotated == rotated
            ]
            if not siblings:
                continue
            sources = [sibling.pieces() for sibling in siblings]
            input_scale = choose_input_scale(sources, siblings[0].format, input_power)
            feedback = None
            # The inputs of different experts' down projections have nothing in common.
            if (
                self._feeds_back
                and rotated
                and input_power is not None
                and weight.attribute != DOWN
            ):
                assert inputs is not None
                feedback = feedback_coefficients(inputs, input_scale)
            for sibling, pieces in zip(siblings, sources, strict=True):
                format = (
                    promoted(sibling.format) if spikes and not sibling.is_pinned else sibling.format
                )
                source = sibling.parameter.detach()
                sibling.install(
                    pack(pieces, format, input_scale, sibling.name, self._owns_sources, feedback)
                )
                # Experts whose rows are interleaved could not leave memory one by one.
                if self._owns_sources and sibling.is_stack and not isinstance(source, Source):
                    releaser(source)()
                del self._pending[sibling]
                self._progress.update()
        self._is_packing = False

    def _first_forward(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        """Stands in for a module's forward during calibration."""
        inputs, *others = *args, *kwargs.values()
        for weight in self._of_module[module]:
            if weight in self._pending and not isinstance(module, nn.Embedding):
                rows = inputs.reshape(-1, inputs.shape[-1])
                if weight.attribute == DOWN:
                    chosen = min(others, key=torch.is_floating_point).reshape(len(rows), -1)
                    experts = chosen[chosen < weight.shape[0]].unique().tolist()
                    routed = [
                        rows[(chosen == expert).any(1)][:_TOKENS_PER_EXPERT] for expert in experts
                    ]
                    rows = torch.cat(list(map(module.activated, experts, routed)))
                self._convert(weight, rows)
        if module is self._head or all(
            isinstance(w.modules[-1], nn.Embedding) for w in self._pending
        ):
            raise _NothingLeft
        output = type(module).forward(module, *args, **kwargs)
        # An embedding waits, in its checkpoint's dtype, for the head that may be tied to it.
        return output.float() if isinstance(module, nn.Embedding) else output

    @contextmanager
    def _intercepting(self, model: nn.Module) -> Iterator[None]:
        modules = [module for module in self._of_module if "forward" not in vars(module)]
        modes = {module: module.training for module in model.modules()}
        for module in modules:
            module.forward = partial(self._first_forward, module)
        model.eval()
        try:
            yield
        finally:
            for module in modules:
                del module.forward
            for module, training in modes.items():
                module.training = training

    def _calibrate(self, model: Any, inputs: dict[str, torch.Tensor]) -> None:
        self._head = getattr(model, "lm_head", None)
        try:
            with self._intercepting(model):
                model(**inputs)
        except _NothingLeft:
            pass
        except Exception as error:
            if self._is_packing:
                raise
            warnings.warn(
                f"Calibration stopped ({type(error).__name__}: {error}). The remaining weights "
                "are rounded without it, which loses more quality.",
                stacklevel=2,
            )
