"""Turns ops into the structs of the native library, whose fields have the same names."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..kernels import structs
from ..kernels.library import float_pointer
from ..kernels.lora import describe_lora
from ..kernels.numa import place_rows
from ..kernels.pages import CPU
from . import definitions as ops
from .operands import Linear
from .trees import map_leaves

_KINDS = {kind.name.replace("_", ""): kind for kind in structs.OpKind}


class Site(NamedTuple):
    """Where ops run, and by which executor: "native", "triton" or "torch"."""

    device: torch.device
    executor: str


HOST = Site(CPU, "native")


def _check_order(segment: Sequence[ops.Op]) -> None:
    has_selected = False
    for before, op in zip([None, *segment], segment, strict=False):
        if has_selected and isinstance(op, (ops.Embed, *ops.STATEFUL)):
            raise ValueError("it needs tokens that were dropped")
        has_selected |= isinstance(op, ops.Select)
        if isinstance(op, ops.RoutedExperts) and not (
            isinstance(before, ops.Route)
            and (before.routing, before.scores.size) == (op.routing, op.experts.count)
        ):
            raise ValueError("its router does not choose among its experts")


def _multiplied_together(op: ops.Op) -> list[tuple[Linear, ...]]:
    """The weights of each multiply whose rows the threads share."""
    if isinstance(op, ops.GatedMlp):
        return [op.gate_up, (op.down,)]
    if isinstance(op, ops.RoutedExperts):
        return [(op.experts.gate_up,), (op.experts.down,)]
    if isinstance(op, ops.ProjectHeads):
        return [(op.weight,)]
    return [op.weights] if isinstance(op, ops.Project) else []


class Segment:
    """Checked ops that run in one call, such as a layer's. It keeps their tensors alive."""

    def __init__(self, segment: Sequence[ops.Op], site: Site = HOST) -> None:
        """Raises ValueError, with the reason, unless the site's executor can run them."""
        self.ops, self.site = list(segment), site
        self.buffer_widths: dict[int, int] = {}
        _check_order(segment)
        for op in segment:
            op.check()
            for each in op.slices():
                end = max(each.starts) + each.size
                self.buffer_widths[each.buffer] = max(end, self.buffer_widths.get(each.buffer, 0))
        self._kept_alive: list[Any] = []
        if site == HOST:
            self.structs = list(map(self._op, segment))
        else:
            self.ops = [map_leaves(op, self._on_device) for op in segment]
        for op in segment:
            store = getattr(getattr(op, "attention", op), "store", None)
            if store is not None and store.device != site.device:
                raise ValueError(f"it is on {site.device}, and reads a cache on {store.device}")
        self.selects = any(isinstance(op, ops.Select) for op in segment)
        # Rotary tables, each with the least and the largest size that an op can take.
        self.rotary_sizes: set[tuple[int, int, int]] = set()
        for op in segment:
            if isinstance(op, ops.WriteKV) and op.rotary_table >= 0:
                self.rotary_sizes.add((op.rotary_table, 0, op.keys.size))
            elif isinstance(op, ops.Angles):
                self.rotary_sizes.add((op.rotary_table, op.destination.size, op.destination.size))

    def _on_device(self, leaf: Any) -> Any:
        """Constants that a family made itself are still on the CPU."""
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if leaf.dtype != torch.float32 or not leaf.is_contiguous():
            raise ValueError(f"it has a {leaf.dtype} tensor where a dense float32 one is needed")
        return leaf.detach().to(self.site.device)

    def _op(self, op: ops.Op) -> structs.Op:
        name = type(op).__name__
        arguments = self._lower(getattr(structs, name), op)
        self._kept_alive.append(arguments)
        for weights in _multiplied_together(op):
            place_rows([each.weight.panels for each in weights if each.weight is not None])
        return structs.Op(_KINDS[name.upper()], ctypes.addressof(arguments))

    def _lower(self, kind: Any, value: Any) -> Any:
        if value is None:
            return kind()
        if kind is ctypes.c_void_p:
            self._kept_alive.append(value.detach())
            return float_pointer(value, *value.shape)
        if kind is structs.Matrix:
            return self._matrix(value)
        if kind is ctypes.POINTER(structs.Link):
            return ctypes.pointer(value)
        if kind is ctypes.POINTER(structs.Part):
            return self._lower(structs.Part * len(value), value)
        if issubclass(kind, ctypes.Array):
            return kind(*(self._lower(kind._type_, each) for each in value))
        if not issubclass(kind, ctypes.Structure):
            return value
        return kind(
            *(
                len(getattr(value, name.removesuffix("_count")))
                if name.endswith("_count")
                else self._lower(field, getattr(value, name))
                for name, field in kind._fields_  # type: ignore[misc]
            )
        )

    def _matrix(self, linear: Linear) -> structs.Matrix:
        weight = linear.weight
        if weight is None or (weight.rows, weight.columns) != (linear.rows, linear.columns):
            raise ValueError(f"its {linear.name} is not low-bit")
        matrix = weight.to_struct()
        matrix.bias = self._lower(ctypes.c_void_p, linear.bias)
        if linear.lora is not None:
            matrix.adapter, tensors = describe_lora(matrix, *linear.lora, linear.lora_peak)
            self._kept_alive += tensors
        return matrix
