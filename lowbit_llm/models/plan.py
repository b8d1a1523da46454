"""A decoder's ops, layer by layer, and which of its layers can run them in a given call."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..devices.probe import can_run_ops
from ..executors.choice import program_of
from ..executors.expert_cache import Offload, offload_of
from ..executors.hybrid import share_with_cpu
from ..kernels.chunks import CHUNK_TOKENS, MOE_CHUNK_TOKENS
from ..kernels.library import empty_floats
from ..kernels.pages import CPU
from ..kernels.structs import SIDE_BUFFER
from ..ops import definitions as ops
from ..ops.lowering import Segment
from ..ops.program import Program
from ..private_names import global_forward_hooks
from ..state.layout import Layout
from .builder import Builder, Common
from .family import Family, Inputs
from .lora import AdapterWatch
from .watch import Watch, Watched

# transformers leaves its capturing hooks behind; they act only when outputs are asked for. The
# others take tensors from device to device, as programs do themselves.
_PASSIVE_HOOKS = {"output_capturing_hook", "to_own_device", "to_callers_device"}


def has_hooks(modules: Iterable[nn.Module]) -> bool:
    if global_forward_hooks():
        return True
    return any(
        getattr(hook, "__name__", "") not in _PASSIVE_HOOKS
        for module in modules
        if module._forward_pre_hooks or module._forward_hooks
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    )


def build_layers(common: Common) -> list[Builder]:
    depth = Watched(common.config, "config", common.watch).num_hidden_layers
    layers = list(getattr(common.decoder, common.family.layers))[:depth]
    common.layout.depth = len(layers)
    return [Builder(common, i).build(layer, common.family.layer) for i, layer in enumerate(layers)]


def _add_select(builders: list[Builder]) -> None:
    """After the model's last write to its stores, only the tokens that need logits go on."""
    for builder in reversed(builders):
        ends = [i + 1 for i, op in enumerate(builder.ops) if isinstance(op, ops.STATEFUL)]
        if ends:
            used = (each.buffer for op in builder.ops[: ends[-1]] for each in op.slices())
            builder.ops.insert(ends[-1], ops.Select(max(SIDE_BUFFER, *used) + 1))
            return


def _with_offloaded_experts(builder: Builder) -> list[ops.Op]:
    layer = builder.ops
    for op in builder.ops:
        if isinstance(op, ops.RoutedExperts) and op.experts in builder.offloaded:
            op.check()
            offload = offload_of(builder.offloaded[op.experts]) or Offload()
            layer = share_with_cpu(layer, op, offload.cache_for(op.experts, builder.site.device))
    return layer


def _state_problem(builders: list[Builder], common: Common) -> str | None:
    """Layers on their own forward keep their state in our stores too, so each needs its own."""
    layout, kinds = (
        common.layout,
        dict(enumerate(getattr(common.config, "layer_types", None) or ())),
    )
    usual = {replace(spec, window=0, device=CPU) for spec in layout.pools}
    for builder in builders:
        layout.device = builder.device or CPU
        if layout.device != CPU and not can_run_ops(layout.device):
            return f"layer {builder.index} is on {layout.device}, where no ops can run"
        if builder.is_complete or builder.index in layout.kv:
            continue
        is_attention = kinds.get(builder.index) in (None, "full_attention", "sliding_attention")
        if not is_attention or len(usual) != 1:
            return f"the state of layer {builder.index} is unknown: {builder.problem}"
        layout.add_kv(builder.index, *usual)
    return layout.problem


class DecoderPlan:
    def __init__(
        self, decoder: nn.Module, family: Family, layout: Layout, strict: bool = False
    ) -> None:
        """`strict` is that of `program_of`."""
        self._strict = strict
        self.family, self.layout, self._config = family, layout, decoder.config
        self._watch, self._adapters = Watch(), AdapterWatch(decoder)
        self._watch.add_child(decoder, family.layers)
        # A plan that held its decoder would keep the weights alive until a garbage collection.
        common = Common(family, self._config, weakref.proxy(decoder), layout, self._watch)
        builders = build_layers(common)
        _add_select(builders)
        self.layers = [builder.roots[""] for builder in builders]
        self.is_indivisible, self._side = common.is_indivisible, common.side
        self.side_width = common.side_width
        state_problem = _state_problem(builders, common)
        self.uses_own_state = state_problem is None

        self.segments: dict[int, Segment] = {}
        self.reasons = [builder.problem or state_problem for builder in builders]
        for index, builder in enumerate(builders):
            try:
                if self.reasons[index] is None:
                    self.segments[index] = Segment(_with_offloaded_experts(builder), builder.site)
            except ValueError as reason:
                self.reasons[index] = str(reason)
        self.layer_programs = {i: self.program_of([each]) for i, each in self.segments.items()}
        is_whole = bool(builders) and not any(self.reasons)
        self.program = self.program_of([*self.segments.values()]) if is_whole else None
        is_moe = any(isinstance(op, ops.RoutedExperts) for each in builders for op in each.ops)
        # Where the first layer takes its input.
        self.device = next((builder.device for builder in builders if builder.device), CPU)
        self.chunk_tokens = MOE_CHUNK_TOKENS if is_moe or self.device != CPU else CHUNK_TOKENS
        offloads = (offload_of(module) for each in builders for module in each.offloaded.values())
        self.chunk_tokens = min((o.chunk_tokens for o in offloads if o), default=self.chunk_tokens)
        # The text model's programs, with a key for their embedding and head.
        self.with_ends: tuple[object, dict[tuple[bool, bool], Program]] | None = None

        roots = [builder.roots.values() for builder in builders]
        self._parts = [[m for root in each for m in root.modules()][1:] for each in roots]
        self._parameters = [[p for root in each for p in root.parameters()] for each in roots]
        self._hook_tables = [
            table
            for module in (*self.layers, *(part for parts in self._parts for part in parts))
            for table in (module._forward_hooks, module._forward_pre_hooks)
        ]

    def program_of(self, segments: Sequence[Segment]) -> Program:
        return program_of(segments, self.layout, self.side_width, self._strict)

    def fits(self, config: Any) -> bool:
        return (
            config is self._config and self._watch.is_unchanged() and self._adapters.is_unchanged()
        )

    def empty_rows(self, tokens: int, width: int) -> torch.Tensor:
        if self.device == CPU:
            return empty_floats(tokens, width)
        return torch.empty(tokens, width, dtype=torch.float32, device=self.device)

    def side_rows(self, decoder: nn.Module, inputs: Inputs) -> torch.Tensor | None:
        """A call's side buffer, with the family's inputs in their columns."""
        if not self.side_width:
            return None
        side = self.empty_rows(sum(count for _, count in inputs.sequences), self.side_width)
        given = self.family.side_inputs(decoder, inputs) if self.family.side_inputs else {}
        for name, rows in given.items():
            side.narrow(1, self._side[name].offset, self._side[name].size).copy_(rows)
        return side

    def reasons_now(self) -> list[str | None]:
        """For each layer, why it must run its own forward in this call, if it must."""
        reasons = self._own_reasons()
        if self.is_indivisible and any(reasons):
            index, first = next((i, reason) for i, reason in enumerate(reasons) if reason)
            return [reason or f"it depends on layer {index}, where {first}" for reason in reasons]
        return reasons

    def _own_reasons(self) -> list[str | None]:
        reasons = list(self.reasons)
        look_for_hooks = any(self._hook_tables) or has_hooks(())
        if not look_for_hooks and not torch.is_grad_enabled():
            return reasons
        for index, reason in enumerate(reasons):
            if reason is None and look_for_hooks and has_hooks(self._parts[index]):
                reasons[index] = "a hook watches one of its modules"
            elif torch.is_grad_enabled() and any(p.requires_grad for p in self._parameters[index]):
                reasons[index] = reason or "its parameters need gradients"
        return reasons

    def layers_have_hooks(self) -> bool:
        """Hooks on a whole layer only need Python between the layers."""
        return any(self._hook_tables) and has_hooks(self.layers)
