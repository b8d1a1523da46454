"""Which layers of a decoder can run natively, kept in step with changes to its modules."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from ..kernels.layers import LayerStack, layer_sizes
from ..kernels.pages import PageShape
from .adapters import AdapterWatch
from .describe import describe_layer
from .family import Family


def has_hooks(modules: Iterable[nn.Module]) -> bool:
    """transformers leaves its capturing hooks behind; they act only when outputs are asked for."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return True
    return any(
        module._forward_pre_hooks
        or any(
            getattr(hook, "__name__", "") != "output_capturing_hook"
            for hook in module._forward_hooks.values()
        )
        for module in modules
    )


class _Watch:
    """Notices a replaced submodule, parameter or forward. It runs every call, so it loops in C."""

    def __init__(self, root: nn.Module) -> None:
        slots: list[tuple[dict[str, Any], str]] = []
        for module in root.modules():
            slots.append((vars(module), "forward"))
            slots += [(module._modules, name) for name in module._modules]
            slots += [(module._parameters, name) for name in module._parameters]
        self._owners, self._names = zip(*slots, strict=True)
        self._values = list(map(dict.get, self._owners, self._names))
        # A loaded adapter adds children.
        self._children = [
            each._modules for each in root.modules() if isinstance(each, nn.ModuleDict)
        ]
        self._counts = list(map(len, self._children))
        self._tensors = list(root.parameters())
        self._pointers = list(map(torch.Tensor.data_ptr, self._tensors))
        # Loading other bytes into a packed weight can change its format.
        self._packed = [t for t in self._tensors if t.dtype == torch.int8 and not t.is_inference()]
        self._versions = list(map(_version_of, self._packed))

    def is_unchanged(self) -> bool:
        return (
            all(map(operator.is_, map(dict.get, self._owners, self._names), self._values))
            and list(map(len, self._children)) == self._counts
            and list(map(torch.Tensor.data_ptr, self._tensors)) == self._pointers
            and list(map(_version_of, self._packed)) == self._versions
        )


_version_of = operator.attrgetter("_version")


class DecoderPlan:
    def __init__(self, layers: nn.ModuleList, config: Any, family: Family, int8: bool) -> None:
        self._source, self._source_length = layers, len(layers)
        self._watch, self._adapters = _Watch(layers), AdapterWatch(layers)
        self.layers = list(layers)[: config.num_hidden_layers]
        self._configured_layers = config.num_hidden_layers
        head_size = getattr(config, "head_dim", None)
        head_size = head_size or config.hidden_size // config.num_attention_heads
        self.page_shape = PageShape(len(self.layers), config.num_key_value_heads, head_size, int8)
        self.is_on_cpu = all(tensor.is_cpu for tensor in layers.parameters())
        self.uses_pages = self.is_on_cpu and self.page_shape.is_supported

        self.stacks: list[LayerStack | None] = []  # one layer each
        self.reasons: list[str | None] = []
        self._kept_alive: list[Any] = []
        described = []
        for index, layer in enumerate(self.layers):
            try:
                struct, tensors = describe_layer(layer, index, config, family, self.page_shape)
            except ValueError as reason:
                self.stacks.append(None)
                self.reasons.append(str(reason))
            else:
                described.append(struct)
                self._kept_alive += tensors
                self.stacks.append(LayerStack([struct], config.hidden_size, self.page_shape))
                self.reasons.append(None)
        self.whole_stack: LayerStack | None = None
        if not any(self.reasons) and len(set(map(layer_sizes, described))) == 1:
            self.whole_stack = LayerStack(described, config.hidden_size, self.page_shape)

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
            and len(layers) == self._source_length
            and config.num_hidden_layers == self._configured_layers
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
