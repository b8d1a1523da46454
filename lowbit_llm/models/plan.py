"""A decoder's ops, layer by layer, and which of its layers can run them in a given call."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..kernels.chunks import CHUNK_TOKENS, MOE_CHUNK_TOKENS
from ..ops.definitions import RoutedExperts
from ..ops.lowering import Segment
from ..ops.native import NativeProgram
from ..private_names import global_forward_hooks
from ..state.layout import Layout
from .builder import Builder
from .family import Family
from .lora import AdapterWatch
from .watch import Watch, Watched


def has_hooks(modules: Iterable[nn.Module]) -> bool:
    """transformers leaves its capturing hooks behind; they act only when outputs are asked for."""
    if global_forward_hooks():
        return True
    return any(
        module._forward_pre_hooks
        or any(
            getattr(hook, "__name__", "") != "output_capturing_hook"
            for hook in module._forward_hooks.values()
        )
        for module in modules
    )


def build_layers(
    layers: nn.ModuleList, config: Any, family: Family, layout: Layout, watch: Watch | None = None
) -> list[Builder]:
    used = list(layers)[: Watched(config, "config", watch).num_hidden_layers]
    return [
        Builder(family, config, layout, index, watch).build(layer, is_last=index == len(used) - 1)
        for index, layer in enumerate(used)
    ]


def _state_problem(builders: list[Builder], layout: Layout, config: Any) -> str | None:
    """Layers on their own forward keep their state in our stores too, so each needs one."""
    kinds = dict(enumerate(getattr(config, "layer_types", None) or ()))
    for builder in builders:
        if builder.index in layout.layers:
            continue
        if kinds.get(builder.index) == "linear_attention":
            return f"the state of layer {builder.index} is unknown: {builder.problem}"
        layout.add_kv(builder.index, builder.kv_spec())
    return layout.problem


class DecoderPlan:
    def __init__(self, layers: nn.ModuleList, config: Any, family: Family, int8: bool) -> None:
        self._source, self._config = layers, config
        self._watch, self._adapters = Watch(layers), AdapterWatch(layers)
        self.layout = Layout(int8)
        builders = build_layers(layers, config, family, self.layout, self._watch)
        self.layers = list(layers)[: len(builders)]
        self.is_on_cpu = all(tensor.is_cpu for tensor in layers.parameters())
        state_problem = _state_problem(builders, self.layout, config)
        self.uses_own_state = self.is_on_cpu and state_problem is None

        self.segments: dict[int, Segment] = {}
        self.reasons = [builder.problem or state_problem for builder in builders]
        for index, builder in enumerate(builders):
            try:
                if self.reasons[index] is None:
                    self.segments[index] = Segment(builder.ops)
            except ValueError as reason:
                self.reasons[index] = str(reason)
        self.layer_programs = {
            index: NativeProgram([segment], self.layout) for index, segment in self.segments.items()
        }
        is_whole = bool(builders) and not any(self.reasons)
        self.program = NativeProgram([*self.segments.values()], self.layout) if is_whole else None
        is_moe = any(isinstance(op, RoutedExperts) for builder in builders for op in builder.ops)
        self.chunk_tokens = MOE_CHUNK_TOKENS if is_moe else CHUNK_TOKENS

        self._parts = [list(layer.modules())[1:] for layer in self.layers]
        self._parameters = [list(layer.parameters()) for layer in self.layers]
        self._hook_tables = [
            table
            for module in layers.modules()
            for table in (module._forward_hooks, module._forward_pre_hooks)
        ]

    def fits(self, layers: nn.ModuleList, config: Any) -> bool:
        return (
            layers is self._source
            and config is self._config
            and self._watch.is_unchanged()
            and self._adapters.is_unchanged()
        )

    def reasons_now(self) -> list[str | None]:
        """For each layer, why it must run its own forward in this call, if it must."""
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
