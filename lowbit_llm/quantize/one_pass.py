"""Packs each weight when the calibration text first reaches it.

So only the layer at hand is ever resident in float, and later layers see the inputs that they will
really get.
"""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import greenlet
import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import logging

from ..kernels.memory import releaser
from ..nn.sources import Source
from ..nn.stacks import DOWN, has_common_form, stack_layouts
from .feedback import SecondMoments
from .interception import evaluating, replacing_forwards
from .rounding import choose_input_scale, pack
from .selection import promoted
from .weight import Weight

# A few layers get a token, usually the first, whose input is this many times the usual energy. What
# they write steers attention in all later layers, so they are worth 6 bits.
_SPIKE_RATIO = 100.0
_TOKENS_PER_EXPERT = 64
# Of one weight's inputs over all batches. With more, a layer is run again instead.
_MOST_KEPT_BYTES = 1 << 27


class _NothingLeft(Exception):
    """Ends the calibration call before it computes logits."""


class _RestartLayer(BaseException):
    """Drops what a layer has computed of a batch."""


class _Inputs:
    """What the batches have shown of a weight's inputs. Those that are not finite do not count."""

    def __init__(self, moments: SecondMoments | None = None) -> None:
        self.moments = moments
        self._energies, self._squares = list[torch.Tensor](), list[torch.Tensor]()

    def add(self, rows: torch.Tensor) -> None:
        energy = torch.linalg.vector_norm(rows, dim=1).square()
        if energy.isfinite().all() and energy.any():
            self._energies.append(energy)
            self._squares += [slab.square().sum(0) for slab in rows.split(1024)]
            if self.moments is not None:
                self.moments.add(rows)

    def power(self) -> torch.Tensor | None:
        """Each column's mean square."""
        tokens = sum(map(len, self._energies))
        return torch.stack(self._squares).sum(0) / tokens if tokens else None

    def has_spikes(self) -> bool:
        energy = torch.cat(self._energies or [torch.zeros(1)])
        return bool(energy.max() > _SPIKE_RATIO * energy.median())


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
        self._seen: dict[Weight, _Inputs] = {}  # by the first of the siblings

    def run(self, model: Any, batches: Sequence[dict[str, torch.Tensor]]) -> None:
        """Weights that the batches do not reach are rounded by their own statistics."""
        with logging.tqdm(
            total=len(self._pending), desc="Converting to low bits"
        ) as self._progress:
            for weight in list(filter(_is_out_of_sight, self._pending)):
                self._convert(weight, _Inputs())
            if batches and self._pending:
                self._calibrate(model, batches)
            while self._pending:
                self._convert(next(iter(self._pending)), _Inputs())

    def _convert(self, weight: Weight, inputs: _Inputs) -> None:
        """Packs the weight and its siblings."""
        input_power, spikes = inputs.power(), inputs.has_spikes() and not weight.is_stack
        for rotated in (True, False):
            siblings = [
                each for each in self._siblings[weight.input_name] if each.format.rotated == rotated
            ]
            if not siblings:
                continue
            sources = [sibling.pieces() for sibling in siblings]
            input_scale = choose_input_scale(sources, siblings[0].format, input_power)
            feedback = None
            if rotated and input_power is not None and inputs.moments is not None:
                feedback = inputs.moments.feedback_coefficients(input_scale)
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

    def _show(self, weight: Weight, module: Any, inputs: torch.Tensor, others: list[Any]) -> bool:
        """Adds a batch's inputs to what is known of them. Says if they are too large to keep."""
        rows = inputs.reshape(-1, inputs.shape[-1])
        if weight.attribute == DOWN:
            chosen = min(others, key=torch.is_floating_point).reshape(len(rows), -1)
            experts = chosen[chosen < weight.shape[0]].unique().tolist()
            routed = [rows[(chosen == expert).any(1)][:_TOKENS_PER_EXPERT] for expert in experts]
            rows = torch.cat(list(map(module.activated, experts, routed)))
        first = self._siblings[weight.input_name][0]
        if first not in self._seen:
            # The inputs of different experts' down projections have nothing in common.
            correlates = self._feeds_back and weight.attribute != DOWN
            self._seen[first] = _Inputs(SecondMoments(rows.shape[1]) if correlates else None)
        self._seen[first].add(rows.float())
        return inputs.nbytes * (self._batch_count - 1) > _MOST_KEPT_BYTES

    def _first_forward(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        """Stands in for a module's forward during calibration."""
        inputs, *others = *args, *kwargs.values()
        for weight in self._of_module[module]:
            if weight in self._pending and not isinstance(module, nn.Embedding):
                batch = greenlet.getcurrent()
                if self._show(weight, module, inputs, others) and vars(batch).get("can_restart"):
                    raise _RestartLayer
                batch.parent.switch()
        if module is self._head or all(
            isinstance(w.modules[-1], nn.Embedding) for w in self._pending
        ):
            raise _NothingLeft
        output = type(module).forward(module, *args, **kwargs)
        # An embedding waits, in its checkpoint's dtype, for the head that may be tied to it.
        return output.float() if isinstance(module, nn.Embedding) else output

    def _layer_forward(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """A batch that has restarted a layer waits with nothing but the layer's input."""
        batch = greenlet.getcurrent()
        while True:
            vars(batch)["can_restart"] = True
            try:
                with suppress(_RestartLayer):
                    # Some layers write to their input.
                    copies = (each.clone() if torch.is_tensor(each) else each for each in args[:1])
                    return type(layer).forward(layer, *copies, *args[1:], **kwargs)
            finally:
                vars(batch)["can_restart"] = False
            batch.parent.switch()

    def _calibrate(self, model: Any, batches: Sequence[dict[str, torch.Tensor]]) -> None:
        """Each batch runs as a coroutine, and waits whenever it reaches a weight in float."""
        self._head, self._batch_count = getattr(model, "lm_head", None), len(batches)

        def read(inputs: dict[str, torch.Tensor]) -> None:
            try:
                model(**inputs)
            except _NothingLeft:
                pass
            except Exception as error:
                warnings.warn(
                    f"Calibration stopped ({type(error).__name__}: {error}). The remaining weights "
                    "are rounded without it, which loses more quality.",
                    stacklevel=1,
                )

        running = [greenlet.greenlet(partial(read, inputs)) for inputs in batches]
        layers = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
        with (
            evaluating(model),
            replacing_forwards(self._of_module, self._first_forward),
            replacing_forwards(layers if len(batches) > 1 else (), self._layer_forward),
        ):
            try:
                while running := [batch for batch in running if not batch.dead]:
                    for batch in running:
                        batch.switch()
                    while self._seen:
                        self._convert(*self._seen.popitem())
            finally:
                for batch in filter(None, running):  # those that have started and not ended
                    batch.throw()
