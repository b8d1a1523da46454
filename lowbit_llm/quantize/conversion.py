"""Converts a model in one pass: each weight is packed when the calibration text first reaches it.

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

from ..kernels.memory import return_freed_memory
from ..nn.layers import float_matrix, install_packed
from .calibration import calibration_inputs, takes_text
from .rounding import choose_input_scale, pack
from .selection import Weight, promoted

# A few layers get a token, usually the first, whose input is this many times the usual energy. What
# they write steers attention in all later layers, so they are worth 6 bits.
_SPIKE_RATIO = 100.0


class _Conversion:
    def __init__(self, weights: list[Weight], owns_sources: bool, progress: Any) -> None:
        self.pending = {module: weight for weight in weights for module in weight.modules}
        self.siblings = defaultdict[str, list[Weight]](list)
        for weight in weights:
            self.siblings[weight.input_name].append(weight)
        self.owns_sources, self.progress = owns_sources, progress
        self.is_packing = False

    def convert(self, weight: Weight, inputs: torch.Tensor | None) -> None:
        """Packs the weight and its siblings. `inputs` is [tokens, columns], if any were seen."""
        self.is_packing = True
        input_power, spikes = None, False
        if inputs is not None and inputs.isfinite().all() and inputs.any():
            squares = inputs.float().square()
            input_power, energy = squares.mean(0), squares.sum(1)
            spikes = bool(energy.max() > _SPIKE_RATIO * energy.median())
        siblings = self.siblings[weight.input_name]
        matrices = [float_matrix(sibling.modules[0]) for sibling in siblings]
        input_scale = choose_input_scale(matrices, weight.format, input_power)
        for sibling, matrix in zip(siblings, matrices, strict=True):
            format = promoted(sibling.format) if spikes else sibling.format
            packed = pack(matrix, format, input_scale, sibling.name, self.owns_sources)
            parameter = nn.Parameter(packed.data, requires_grad=False)
            for module in sibling.modules:
                install_packed(module, parameter)
                del self.pending[module]
            self.progress.update()
        self.is_packing = False

    def first_forward(
        self, module: nn.Module, inputs: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """Stands in for a module's forward during calibration."""
        if module in self.pending and not isinstance(module, nn.Embedding):
            self.convert(self.pending[module], inputs.reshape(-1, inputs.shape[-1]))
        output = type(module).forward(module, inputs, *args, **kwargs)
        # An embedding waits, in its checkpoint's dtype, for the head that may be tied to it.
        return output.float() if isinstance(module, nn.Embedding) else output

    @contextmanager
    def intercepting(self, model: nn.Module) -> Iterator[None]:
        modules = [module for module in self.pending if "forward" not in vars(module)]
        modes = {module: module.training for module in model.modules()}
        for module in modules:
            module.forward = partial(self.first_forward, module)
        model.eval()
        try:
            yield
        finally:
            for module in modules:
                del module.forward
            for module, training in modes.items():
                module.training = training

    def calibrate(self, model: nn.Module, tokenizer: Any) -> None:
        try:
            with self.intercepting(model):
                model(**calibration_inputs(model, tokenizer))
        except Exception as error:
            if self.is_packing:
                raise
            warnings.warn(
                f"Calibration stopped ({type(error).__name__}: {error}). The remaining weights "
                "are rounded without it, which loses more quality.",
                stacklevel=2,
            )


def _make_rest_float32(model: nn.Module, weights: list[Weight], owns_sources: bool) -> None:
    packed = {id(module._parameters["weight"]) for weight in weights for module in weight.modules}
    for tensor in (*model.parameters(), *model.buffers()):
        if id(tensor) not in packed:
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            # Any view of the source file would keep all of it mapped.
            tensor.data = tensor.data.to(dtype, copy=owns_sources)


@torch.no_grad()
def convert_model(
    model: nn.Module, weights: list[Weight], calibrated: bool, tokenizer: Any, owns_sources: bool
) -> None:
    """With `owns_sources`, the float weights are unmodified views of a file, or ours alone."""
    _make_rest_float32(model, weights, owns_sources)
    with logging.tqdm(total=len(weights), desc="Converting to low bits") as progress:
        conversion = _Conversion(weights, owns_sources, progress)
        if calibrated and takes_text(model):
            if tokenizer is None:
                warnings.warn(
                    "No tokenizer was found, so calibration runs on random tokens, which loses "
                    "more quality. Pass tokenizer=.",
                    stacklevel=2,
                )
            conversion.calibrate(model, tokenizer)
        for weight in weights:
            if weight.modules[0] in conversion.pending:
                conversion.convert(weight, None)
    return_freed_memory()
