"""Converts a loaded model: what is kept as it was rounded, on what text, and within what size."""

import copy
import dataclasses
import hashlib
import re
import statistics
import warnings
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ..checkpoints.spill import Spill
from ..formats import FORMATS
from ..formats.rounded import RoundedMatrix, repack
from ..kernels.library import NotFiniteError
from ..kernels.memory import return_freed_memory
from ..models.patch import fuse, unfuse
from ..nn.mapped_table import adopt_tables, mapped_tables
from ..nn.sources import ComputedSource, Source
from .budget import fit_formats, least_bytes, measure_sensitivity
from .calibration import built_in_ids, call_inputs, own_window, takes_text
from .config import LowBitConfig
from .divergence import Divergence
from .one_pass import OnePass
from .own_text import write_windows
from .rounding import not_finite_error, require_finite
from .selection import select_weights
from .texts import Document, to_windows
from .weight import Weight

_WINDOW_TOKENS = 512
# Channel sizes show in a few tokens. Their correlations need several times a layer's width.
_TOKENS = {"default": 2048, "best": 16384}
_BATCH_TOKENS = 2048
_SENSITIVITY_TOKENS, _SENSITIVITY_WINDOW = 2304, 192
# A backward pass keeps about each weight's inputs and outputs, and gets this much for them.
_BACKWARD_FLOATS = 1 << 28
# Decoding slows in proportion to the bytes.
_BEST_GROWTH = 1.025
# Weights that stay in float are worth a warning from this share of all, or this many.
_NOTABLE_SHARE, _NOTABLE_COUNT = 0.04, 250_000_000


def _repack(weight: Weight, matrices: list[RoundedMatrix]) -> str | None:
    """Returns a notice, if the values have changed."""
    try:
        weight.install(repack(matrices))
    except NotFiniteError:
        raise not_finite_error(weight.name) from None
    return matrices[0].notice


def _pin_to_close_format(weight: Weight, source: Source) -> str:
    """For values that no format holds exactly. Returns a notice."""
    is_computed = isinstance(source, ComputedSource)
    stored_as, format = source.details[1:3] if is_computed else ("mixed formats", "sym_int8")
    weight.format, weight.is_pinned = FORMATS[format], True
    error = "2%" if format == "int6" else "0.6%"
    return f"Weights in {stored_as} are converted to {format}, which changes them by about {error}"


def _keep_rounded(weights: list[Weight], config: LowBitConfig) -> list[Weight]:
    """Packs what the checkpoint has rounded already. Returns the weights that are left to round."""
    left, notices = [], dict[str | None, str]()  # each with a weight that it applies to
    for weight in weights:
        sources = [piece for piece in weight.pieces()[0] if isinstance(piece, Source)]
        if weight.is_pinned or not sources:
            left += [weight] if weight.is_pinned or config.format else []
        elif matrices := weight.rounded_already():
            notices[_repack(weight, matrices) or None] = weight.name
        else:
            notices[_pin_to_close_format(weight, sources[0])] = weight.name
            left.append(weight)
    notices.pop(None, None)
    for notice, name in notices.items():
        warnings.warn(f"{notice} ({name}, for one).", stacklevel=2)
    tuned = config.quality == "best" or config.memory_budget or config.format not in (None, "int4")
    if weights and tuned and all(weight.is_pinned for weight in left) and not config.layer_formats:
        warnings.warn(
            "This checkpoint is rounded already and keeps its values, so the format, quality and "
            "budget that were asked for apply to none of its weights.",
            stacklevel=2,
        )
    return left


def _warn_of_floats(
    model: nn.Module, selected: list[Weight], config: LowBitConfig, fresh: frozenset[str]
) -> None:
    """Says what will take far more memory than low bits would, unless the caller chose that."""
    sizes = {
        name: parameter.numel()
        for name, parameter in model.named_parameters()
        if name not in fresh and not any(part in name for part in config.modules_to_not_convert)
    }
    notable = min(_NOTABLE_COUNT, _NOTABLE_SHARE * sum(p.numel() for p in model.parameters()))

    def warn(names: list[str], reason: str) -> None:
        if names and (count := sum(sizes[name] for name in names)) > notable:
            warnings.warn(
                f"{count:,} weights stay in float32, such as "
                f"{max(names, key=sizes.__getitem__)}. {reason}",
                stacklevel=3,
            )

    packable = {id(weight.parameter) for weight in selected}
    matrices = [n for n, p in model.named_parameters() if p.dim() > 1 and id(p) not in packable]
    warn([name for name in matrices if name in sizes], "That kind of layer is not converted.")
    # Quantizers leave the vocabulary's weights in float as a rule, and the docs say so.
    floats = [w for w in selected if not w.is_pinned and not w.is_rounded]
    if not config.format and len(floats) < len(selected):
        in_layers = [w.name for w in floats if w.name in sizes and re.search(r"\.\d+\.", w.name)]
        warn(in_layers, "Add load_in_4bit=True to convert them too.")


def _make_rest_float32(model: nn.Module, weights: list[Weight], owns_sources: bool) -> None:
    later = {id(weight.parameter) for weight in weights}
    read: dict[int, tuple[Source, nn.Parameter]] = {}
    for module in model.modules():
        for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if tensor is None or id(tensor) in later or not tensor.is_floating_point():
                continue
            if isinstance(tensor, Source):
                if id(tensor) not in read:
                    read[id(tensor)] = (
                        tensor,
                        nn.Parameter(tensor.materialize(), requires_grad=False),
                    )
                setattr(module, name, read[id(tensor)][1])
            else:
                # Any view of the source file would keep all of it mapped.
                tensor.data = tensor.data.to(torch.float32, copy=owns_sources)


def _users_windows(
    model: Any, tokenizer: Any, documents: dict[str, Document], most: int
) -> torch.Tensor:
    """[count, size]. The size is chosen so that hardly any of a short text is left over."""
    if tokenizer is None:
        raise ValueError("calibration needs a tokenizer, and none was found. Pass tokenizer=.")
    windows = to_windows(documents, tokenizer, own_window(model, _WINDOW_TOKENS), most)
    size = sum(map(len, windows)) // len(windows)
    return torch.stack([w for w in to_windows(documents, tokenizer, size, most) if len(w) == size])


def _batches(model: Any, ids: torch.Tensor | None) -> list[dict[str, Any]]:
    parts = () if ids is None else ids.split(max(1, _BATCH_TOKENS // ids.shape[1]))
    return [call_inputs(model, part) for part in parts]


def _draft_of(model: Any, weights: list[Weight], inputs: Any, owns_sources: bool) -> Any:
    """A plain conversion beside the model, which keeps its float weights."""
    shared: dict[int, Any] = {id(parameter): parameter for parameter in model.parameters()}
    draft = copy.deepcopy(model, shared).eval()
    twins = [dataclasses.replace(w, modules=[shared[id(m)] for m in w.modules]) for w in weights]
    OnePass(twins, owns_sources).run(draft, inputs)
    return draft


def _sensitivity(
    model: Any, draft: Any, weights: list[Weight], ids: torch.Tensor | None
) -> dict[Weight, float]:
    per_token = sum(sum(weight.shape[1:]) * min(weight.shape[0], 8) for weight in weights)
    size = min(max(_BACKWARD_FLOATS // per_token, 16), _SENSITIVITY_WINDOW)
    rows = [] if ids is None else ids[: _SENSITIVITY_TOKENS // size, :size].split(1)
    costs = measure_sensitivity(draft, (call_inputs(model, row) for row in rows))
    names = {module: name for name, module in model.named_modules()}
    found = {
        weight: float(sum(costs[names[module]] for module in weight.modules)) for weight in weights
    }
    # What the text does not reach, such as a vision tower, counts as a typical weight.
    typical = statistics.median([cost for cost in found.values() if cost] or [1.0])
    return {weight: cost or typical for weight, cost in found.items()}


def _other_bytes(model: nn.Module, weights: list[Weight]) -> int:
    later = {id(weight.parameter) for weight in weights}
    return sum(parameter.nbytes for parameter in model.parameters() if id(parameter) not in later)


def _calibration_ids(
    model: Any, config: LowBitConfig, tokenizer: Any, documents: dict[str, Document] | None
) -> torch.Tensor | None:
    """The text that is known before the model has written any: [windows, tokens]."""
    if not takes_text(model):
        if documents is not None or config.quality == "best":
            raise ValueError(
                f'calibration and quality="best" need a model that reads text, '
                f"and {type(model).__name__} does not."
            )
        return None
    if documents is not None:
        config.require_calibrated_format("calibration needs")
        return _users_windows(model, tokenizer, documents, _TOKENS[config.quality])
    if config.quality == "best" and (tokenizer is None or not _can_write(model)):
        raise ValueError(
            'Here quality="best" needs a tokenizer and text. Pass tokenizer= and calibration=.'
        )
    if tokenizer is None:
        warnings.warn(
            "No tokenizer was found, so calibration runs on random tokens, which loses more "
            "quality. Pass tokenizer=.",
            stacklevel=3,
        )
    return built_in_ids(model, tokenizer)[None]


def _can_write(model: Any) -> bool:
    return hasattr(model, "generate") and not model.config.is_encoder_decoder


def _with_own_text(draft: Any, tokenizer: Any, given: torch.Tensor | None) -> torch.Tensor:
    """Fills the user's windows up with the model's own."""
    size = own_window(draft, _WINDOW_TOKENS) if given is None else given.shape[1]
    count = min(_TOKENS["best"] // size, 64) - (0 if given is None else len(given))
    if given is not None and (count <= 0 or not _can_write(draft)):
        return given
    fuse(draft)
    written = write_windows(draft, tokenizer, count, size)
    unfuse(draft)
    return written if given is None else torch.cat((given, written))


@torch.no_grad()
def convert_model(
    model: Any,
    config: LowBitConfig,
    tokenizer: Any,
    documents: dict[str, Document] | None = None,
    owns_sources: bool = False,
    fresh: frozenset[str] = frozenset(),
    spill: Spill | None = None,
) -> None:
    """With `owns_sources`, the float weights are unmodified views of a file, or ours alone.

    `fresh` names parameters that the checkpoint lacks. They stay in float, to be trained.
    """
    if isinstance(model, PreTrainedModel):  # the save of any other module holds only parameters
        adopt_tables(model)
    weights = [weight for weight in select_weights(model, config) if weight.name not in fresh]
    for weight in weights:
        weight.spill = spill
    _warn_of_floats(model, weights, config, fresh)
    weights = _keep_rounded(weights, config)
    if documents is not None and not weights:
        raise ValueError("This checkpoint is rounded already. Calibrate the original model.")
    ids = None
    if documents is not None or (config.format and any(w.format.rotated for w in weights)):
        ids = _calibration_ids(model, config, tokenizer, documents)
    _make_rest_float32(model, weights, owns_sources)
    # The others are checked as they are packed, so that they are read only once.
    require_finite(model, skip={id(weight.parameter) for weight in weights})
    others, is_best = _other_bytes(model, weights), config.quality == "best"
    if config.memory_budget and config.memory_budget < others + least_bytes(weights):
        raise ValueError(
            f"A memory_budget of {config.memory_budget / 1e6:,.1f} MB is too small: in 2 bits this "
            f"model needs {(others + least_bytes(weights)) / 1e6 + 0.05:,.1f} MB."
        )
    source = "built-in" if documents is None else "given"
    if weights and (is_best or config.memory_budget):
        draft = _draft_of(model, weights, _batches(model, ids)[:1], owns_sources)
        if is_best:
            ids = _with_own_text(draft, tokenizer, None if documents is None else ids)
            source = "written by the model" if documents is None else source
        budget = config.memory_budget or int(
            sum(p.nbytes for p in draft.parameters()) * _BEST_GROWTH
        )
        fit_formats(weights, _sensitivity(model, draft, weights, ids), budget - others)
        del draft
    if ids is not None:
        digest = hashlib.sha256(ids.numpy().tobytes()).hexdigest()
        config.calibration = {"text": source, "tokens": ids.numel(), "sha256": digest}
    with ExitStack() as reading:
        for table in mapped_tables(model).values():
            reading.enter_context(table.read_once(random_reads=True))
        reports = config.memory_budget and config.calibration and tokenizer and _can_write(model)
        divergence = Divergence(model, weights, tokenizer, owns_sources) if reports else None
        OnePass(weights, owns_sources, is_best).run(model, _batches(model, ids))
        if divergence is not None and config.calibration is not None:
            config.calibration["kl"] = round(divergence.mean(), 5)
    return_freed_memory()
