"""What a model needs of a device's memory: weights, caches, and the executor's buffers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..executors.expert_cache import wave_size
from ..kernels.chunks import MOE_CHUNK_TOKENS
from ..models.builder import Common
from ..models.patch import find_decoders
from ..models.plan import build_layers
from ..nn.stacks import PackedStacks, stack_names, stack_shape
from ..ops import definitions as ops
from ..state.layout import Layout

CACHE_TOKENS = 8192
_GRAPH_TOKENS = 128  # the frames of all graphs for short steps, and the step between longer ones
_ATTENTION_LANES = 16  # only in short steps
_RECURRENT = ops.Conv, ops.DeltaRule, ops.Scan
_UNFUSED_ROWS = 24  # a guess at what a layer's own forward holds at once, in hidden states


def tensors_of(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


def size_of(tensors: Iterable[torch.Tensor]) -> int:
    return sum({id(each): each.nbytes for each in tensors}.values())


@dataclass
class Stack:
    """A module of routed experts."""

    name: str
    module: nn.Module

    @property
    def count(self) -> int:
        return stack_shape(self.module, stack_names(self.module)[0])[0]

    @property
    def nbytes(self) -> int:
        return size_of(tensors_of(self.module))

    @property
    def wave_bytes(self) -> int:
        return wave_size(self.count, self.nbytes // self.count) * self.nbytes // self.count


@dataclass
class Layer:
    name: str
    dense: list[torch.Tensor]
    stacks: list[Stack]
    cache_bytes: int = 0  # for CACHE_TOKENS tokens


def _outermost_lists(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The members of its ModuleLists, with their names."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList):
            yield prefix + name, child
        else:
            yield from _outermost_lists(child, f"{prefix}{name}.")


def _layer(name: str, module: nn.Module) -> Layer:
    found = module.named_modules(prefix=name)
    stacks = [Stack(path, each) for path, each in found if isinstance(each, PackedStacks)]
    routed = {id(tensor) for stack in stacks for tensor in tensors_of(stack.module)}
    return Layer(name, [each for each in tensors_of(module) if id(each) not in routed], stacks)


def _cache_bytes(op: Any, tokens: int) -> int:
    if isinstance(op, ops.WriteKV | ops.ChooseKeys):
        spec = (op.attention if isinstance(op, ops.WriteKV) else op).store.spec
        kept = min(tokens, spec.window + MOE_CHUNK_TOKENS) if spec.window else tokens
        return int(kept * spec.page_shape(1).token_bytes)
    # A step reads one recurrent state and writes another.
    return 2 * 4 * op.store.spec.state_floats if isinstance(op, _RECURRENT) else 0


def _passing_floats(op: ops.Op) -> int:
    """What an op's kernels hold for each token while they run. Rounded inputs take a quarter."""
    if isinstance(op, ops.GatedMlp):
        return 2 * op.source.size + 5 * op.down.columns // 2
    if isinstance(op, ops.RoutedExperts):
        experts = op.experts
        return (
            5 * experts.per_token * (experts.wide_rows + experts.hidden_size) // 4 + experts.count
        )
    return 2 * op.source.size if isinstance(op, ops.Project) else 0


class Needs:
    """A layer is a member of a ModuleList. Only its experts may lie apart from it."""

    def __init__(self, model: nn.Module) -> None:
        layers = {module: _layer(name, module) for name, module in _outermost_lists(model)}
        self.tensors = tensors_of(model)
        inside = {id(tensor) for module in layers for tensor in tensors_of(module)}
        self.rest_bytes = size_of(each for each in self.tensors if id(each) not in inside)
        config: Any = getattr(model, "config", None)
        config = (
            config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else None
        )
        generates = hasattr(model, "generate")
        self._vocabulary = (getattr(config, "vocab_size", None) or 0) * generates
        tokens = min(CACHE_TOKENS, getattr(config, "max_position_embeddings", None) or CACHE_TOKENS)
        width = getattr(config, "hidden_size", None) or 0
        # In floats for each token.
        self._buffers, self._passing, self._lanes, self._slots = 0, _UNFUSED_ROWS * width, 0, 0
        self._window_bytes = 0

        described = self._read_ops(model)
        for module, layer in layers.items():
            if module in described:
                layer.cache_bytes = sum(_cache_bytes(op, tokens) for op in described[module])
            elif generates and not described:
                heads = getattr(config, "num_attention_heads", None) or 1
                share = (getattr(config, "num_key_value_heads", None) or heads) / heads
                layer.cache_bytes = int(2 * 4 * width * share * tokens)
        # The decoder's layers run for every token, so they get a GPU before a vision tower's.
        order = sorted(layers, key=lambda module: module not in described)
        self.layers = [layers[module] for module in order if layers[module].dense]

    def _read_ops(self, model: nn.Module) -> dict[nn.Module, list[ops.Op]]:
        described = {
            builder.roots[""]: builder.ops
            for _, decoder, family in find_decoders(model)
            for builder in build_layers(Common(family, decoder.config, decoder, Layout()))
            if builder.is_complete
        }
        widths: dict[int, int] = {}
        every = [op for layer in described.values() for op in layer]
        for op in every:
            for part in op.slices():
                widths[part.buffer] = max(widths.get(part.buffer, 0), part.starts[-1] + part.size)
            if isinstance(op, ops.Attend):
                self._lanes = max(self._lanes, _ATTENTION_LANES * op.destination.width)
            elif isinstance(op, ops.RoutedExperts):
                self._slots = max(self._slots, (op.experts.per_token + 1) * op.experts.hidden_size)
        self._buffers = sum(widths.values())
        # A layer with a window keeps a whole chunk beside it.
        windows = (op for op in every if isinstance(op, ops.WriteKV) and op.attention.window)
        self._window_bytes = sum(_cache_bytes(op, 1) for op in windows)
        self._passing = max(map(_passing_floats, every), default=self._passing)
        return described

    def buffer_bytes(self, chunk_tokens: int, offloaded: Iterable[Stack] = ()) -> int:
        """Of a device that runs such chunks, and whose layers leave these experts on the CPU."""
        wave = max((stack.wave_bytes for stack in offloaded), default=0)
        tokens = chunk_tokens + _GRAPH_TOKENS
        # A frame has each buffer twice: for all tokens, and for those that need logits.
        frames = 2 * tokens * (self._buffers + self._slots * bool(wave))
        # The graphs for a prompt's chunks keep their frames, and share room for what passes.
        chunks = range(0, min(chunk_tokens, MOE_CHUNK_TOKENS) + 1, _GRAPH_TOKENS)
        graphs = 0 if wave else sum(chunks) * self._buffers + chunks[-1] * self._passing
        short_steps = _GRAPH_TOKENS * (self._lanes + 2 * self._vocabulary)
        floats = frames + tokens * self._passing + graphs + short_steps
        return 4 * floats + wave + chunk_tokens * self._window_bytes
