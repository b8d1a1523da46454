"""explain(): what is stored, and which path each layer takes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from itertools import groupby
from typing import cast

import torch
from torch import nn

from ..executors.expert_cache import expert_caches
from ..executors.hybrid import FillMisses
from ..generation.runtime import runtime_of
from ..kernels.library import active_isa
from ..kernels.threads import thread_count
from ..models import family_names
from ..models.decoder import FusedDecoder
from ..models.patch import find_decoders, is_assistant
from ..nn.layers import PACKABLE
from ..nn.mapped_table import mapped_tables
from ..nn.packed_module import HoldsPacked, is_low_bit
from ..nn.stacks import stack_names, stack_shape
from ..ops.program import Program


@dataclass(frozen=True)
class WeightReport:
    name: str
    format: str  # a low-bit format, or a float dtype
    shape: tuple[int, ...]
    nbytes: int
    tied_to: str | None  # the weight that stores these bytes, if another does


@dataclass(frozen=True)
class LayerReport:
    name: str
    fused: bool
    reason: str | None  # why not
    last_call_reason: str | None  # why the latest call was not fused, if it was not
    runs_on: str | None = None  # for a fused layer that the CPU's kernels do not run


@dataclass(frozen=True)
class ExpertCacheReport:
    """Over all layers that leave their experts on the CPU. It counts tokens' choices of experts."""

    cached: int
    experts: int
    nbytes: int
    hits: int
    streamed: int  # their experts were sent to the device for one chunk of a prompt
    on_cpu: int
    swaps: int  # experts that have entered the cache since it was first filled

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.streamed + self.on_cpu)

    def __str__(self) -> str:
        return (
            f"{self.cached:,} of {self.experts:,} experts in {self.nbytes / 1e6:,.1f} MB; hit rate "
            f"{self.hit_rate:.0%} ({self.hits:,} hits, {self.streamed:,} streamed, "
            f"{self.on_cpu:,} on the CPU; {self.swaps:,} swaps)"
        )


@dataclass(frozen=True, repr=False)
class Report:
    instruction_set: str
    threads: int
    kv_cache: str
    nbytes: int  # of all parameters
    weights: tuple[WeightReport, ...]
    layers: tuple[LayerReport, ...]
    devices: tuple[tuple[str, int], ...] = ()  # each with the bytes of its parameters
    expert_cache: ExpertCacheReport | None = None
    kl: float | None = None  # from the float model, as measured when a memory_budget was filled

    def __repr__(self) -> str:
        lines = [
            f"{self.nbytes / 1e6:,.1f} MB of parameters; {self.instruction_set} kernels on "
            f"{self.threads} threads; KV cache: {self.kv_cache}",
        ]
        sizes: Counter[str] = Counter()
        for weight in self.weights:
            sizes[weight.format] += 0 if weight.tied_to else weight.nbytes
        lines += [f"  {format}: {size / 1e6:,.1f} MB" for format, size in sizes.most_common()]
        lines += [] if self.kl is None else [f"  KL from the float model: {self.kl:.3f}"]
        if any(device != "cpu" for device, _ in self.devices):
            lines.append("Placement")
            lines += [f"  {device}: {size / 1e6:,.1f} MB" for device, size in self.devices]
            lines += [f"  expert cache: {self.expert_cache}"] if self.expert_cache else []
        layers = _summarized((layer.name, _path_of(layer)) for layer in self.layers)
        weights = _summarized((weight.name, _size_of(weight)) for weight in self.weights)
        return "\n".join([*lines, "Layers", *layers, "Weights", *weights])


def _path_of(layer: LayerReport) -> str:
    path = "fused" if layer.fused else f"own forward: {layer.reason}"
    path += f", {layer.runs_on}" if layer.fused and layer.runs_on else ""
    if layer.fused and layer.last_call_reason:
        path += f" (own forward in the last call: {layer.last_call_reason})"
    return path


def _size_of(weight: WeightReport) -> str:
    size = f"tied to {weight.tied_to}" if weight.tied_to else f"{weight.nbytes:,} bytes"
    return f"{weight.format} {list(weight.shape)}, {size}"


def _summarized(rows: Iterable[tuple[str, str]]) -> list[str]:
    """Three or more layers of which the same is said share a line, as in layers.{0-2,5}.mlp."""
    alike = defaultdict[tuple[str, str, str], list[str]](list)
    for name, said in rows:
        numbered = re.fullmatch(r"(.*?\.)(\d+)(\..*|)", name)
        before, number, after = numbered.groups() if numbered else (name, "", "")
        alike[before, after, said].append(number)
    lines = []
    for (before, after, said), numbers in alike.items():
        if len(numbers) > 2:
            runs = groupby(enumerate(numbers), lambda pair: int(pair[1]) - pair[0])
            spans = [[number for _, number in run] for _, run in runs]
            numbers = ["{" + ",".join("-".join(dict.fromkeys((s[0], s[-1]))) for s in spans) + "}"]
        lines += [f"  {before}{number}{after}: {said}" for number in numbers]
    return lines


def _report_weights(model: nn.Module) -> list[WeightReport]:
    reports, first_owner = [], dict[int, str]()
    for name, module in model.named_modules():
        packed = module.packed_weights() if isinstance(module, HoldsPacked) else {}
        for attribute in ("weight",) if isinstance(module, PACKABLE) else stack_names(module):
            if (stored := module._parameters.get(attribute)) is None:
                continue
            is_stack = not isinstance(module, PACKABLE)
            own_name = f"{name}.{attribute}" if is_stack else name
            format = (
                packed[attribute].format.name
                if attribute in packed
                else str(stored.dtype).split(".")[1]
            )
            shape = (
                stack_shape(module, attribute)
                if is_stack
                else cast(torch.Tensor, module.weight).shape
            )
            owner = first_owner.setdefault(id(stored), own_name)
            tied_to = None if owner == own_name else owner
            reports.append(WeightReport(own_name, format, tuple(shape), stored.nbytes, tied_to))
    for name, table in mapped_tables(model).items():
        reports.append(
            WeightReport(name, f"{table.format}, mapped", table.shape, table.nbytes, None)
        )
    return reports


def _site(program: Program) -> str | None:
    site = program.runs_on()
    for op in (op for each in program.segments for op in each.ops if isinstance(op, FillMisses)):
        site = f"{site}; experts on the CPU, {op.cache.capacity} of {op.cache.host.count} cached"
    return site


def explain_layers(model: nn.Module) -> list[LayerReport]:
    reports = []
    for prefix, decoder, family in find_decoders(model):
        if isinstance(decoder, FusedDecoder):
            with torch.no_grad():
                problem = decoder.settings_problem({})
                reasons = [reason or problem for reason in decoder.fusion_plan().reasons_now()]
            last = dict(enumerate(decoder._lowbit_fusion.last_reasons.value or ()))
            programs = decoder.fusion_plan().layer_programs
            sites = {index: _site(program) for index, program in programs.items()}
        else:
            why = "optimize_model is off" if is_low_bit(decoder) else "its weights are not low-bit"
            why = "it is fused only while it drafts" if is_assistant(model) else why
            reasons, last = [why] * len(decoder.get_submodule(family.layers)), {}
            sites = {}
        reports += [
            LayerReport(
                f"{prefix}.{family.layers}.{i}".lstrip("."),
                reason is None,
                reason,
                last.get(i),
                sites.get(i),
            )
            for i, reason in enumerate(reasons)
        ]
    if reports:
        return reports
    kind = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
    reason = f"{kind} is not one of the fused families, which `lowbit-llm info` lists"
    if kind in family_names():
        reason = "it runs a checkpoint's own code"
    stacks = [(name, m) for name, m in model.named_modules() if isinstance(m, nn.ModuleList)]
    outermost = [
        f"{name}.{index}"
        for name, stack in stacks
        if not any(name.startswith(f"{other}.") for other, _ in stacks)
        for index in range(len(stack))
    ]
    return [LayerReport(name, False, reason, None) for name in outermost or ["the model"]]


def _report_devices(model: nn.Module) -> tuple[tuple[str, int], ...]:
    sizes: Counter[str] = Counter()
    for parameter in model.parameters():
        sizes[str(parameter.device)] += parameter.nbytes
    return tuple(sizes.items())


def _report_expert_cache(model: nn.Module) -> ExpertCacheReport | None:
    rows = [
        (each.capacity, each.host.count, each.copies.nbytes if each.copies else 0)
        + astuple(each.counts)
        for each in expert_caches(model)
    ]
    return ExpertCacheReport(*map(sum, zip(*rows, strict=True))) if rows else None


def explain(model: nn.Module) -> Report:
    """Formats, bytes, and the path of each layer with its reason. Print it, or read its fields."""
    settings = getattr(getattr(model, "config", None), "quantization_config", None)
    return Report(
        instruction_set=active_isa(),
        threads=thread_count(),
        kv_cache=runtime_of(model).cache_format or "transformers' own",
        nbytes=sum(parameter.nbytes for parameter in model.parameters()),
        weights=tuple(_report_weights(model)),
        layers=tuple(explain_layers(model)),
        devices=_report_devices(model),
        expert_cache=_report_expert_cache(model),
        kl=(getattr(settings, "calibration", None) or {}).get("kl"),
    )
