"""A layer's experts stay in the host's memory, and a device holds copies of the popular ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ..devices.probe import find_backend
from ..formats import PackedWeight
from ..kernels import structs
from ..kernels.chunks import MOE_CHUNK_TOKENS
from ..kernels.experts import padded_rows
from ..kernels.library import call, float_pointer
from ..kernels.numa import place_rows
from ..nn.extend import Transient
from ..ops.operands import Experts, Linear
from ..ops.trees import key_of
from .expert_popularity import Popularity

# With so many tokens for an expert, sending it to the device is taken to be quicker than the CPU.
STREAMED_FROM_TOKENS = 32
_WAVE_BYTES = 64 << 20


def wave_size(experts: int, expert_bytes: int) -> int:
    """The experts that are on the device at once while they are streamed."""
    return max(1, min(experts // 4, _WAVE_BYTES // expert_bytes))


def _weight(stack: Linear) -> PackedWeight:
    assert stack.weight is not None
    return stack.weight


class Copies:
    """Some of a layer's experts as a stack on a device, in which each has a place."""

    def __init__(self, host: Experts, numbers: Sequence[int], device: torch.device) -> None:
        stacks, self._parts = [], list[tuple[torch.Tensor, torch.Tensor]]()
        for stack, rows in ((host.gate_up, host.wide_rows), (host.down, host.hidden_size)):
            weight = _weight(stack).with_room_for(len(numbers) * padded_rows(rows), device)
            own, bias = weight.panels.view(len(numbers), -1), None
            self._parts.append((_weight(stack).panels.view(host.count, -1), own))
            if stack.bias is not None:
                bias = torch.empty(len(numbers), rows, dtype=torch.float32, device=device)
                self._parts.append((stack.bias, bias))
            stacks.append(replace(stack, rows=weight.rows, weight=weight, bias=bias))
        self.experts = replace(host, gate_up=stacks[0], down=stacks[1], count=len(numbers))
        self.nbytes = sum(own.nbytes for _, own in self._parts)
        self.place_of = np.full(host.count, -1)  # by expert
        self._device = device
        self._table: torch.Tensor | None = None
        for place, expert in enumerate(numbers):
            self._upload(expert, place)

    def _upload(self, expert: int, place: int) -> None:
        """On the stream of the kernels, so that none can see half an expert."""
        for source, own in self._parts:
            own[place].copy_(source[expert], non_blocking=True)
        self.place_of[expert] = place

    def swap(self, new: int, old: int) -> None:
        """If it is interrupted, the place is merely unused."""
        place, self._table = int(self.place_of[old]), None
        self.place_of[old] = -1
        self._upload(new, place)

    def translate(self, routing: torch.Tensor, output: torch.Tensor) -> None:
        """Copies a Route's rows, with places or -1 for the experts. The host does not wait."""
        if self._table is None:
            self._table = torch.from_numpy(self.place_of.astype(np.float32)).to(self._device)
        shares, numbers = routing.chunk(2, dim=1)
        output.copy_(torch.cat((shares, self._table[numbers.long()]), dim=1))


@dataclass
class Counts:
    """Of slots, by where they were computed, and of the experts that entered the cache."""

    hits: int = 0
    streamed: int = 0
    on_cpu: int = 0
    swaps: int = 0


class ExpertCache:
    """It starts with the first experts, so that its memory is taken before anything runs."""

    def __init__(self, host: Experts, capacity: int, device: torch.device) -> None:
        weights = [_weight(stack) for stack in (host.gate_up, host.down)]
        self.host, self.device, self.counts = host, device, Counts()
        # A format that the device cannot multiply stays on the CPU.
        self._uses_device = all(
            find_backend(device, each.format).backend.runs_ops for each in weights
        )
        self.capacity = min(capacity, host.count) * self._uses_device
        self.copies = Copies(host, range(self.capacity), device) if self.capacity else None
        self._popularity = Popularity(host.count, self.capacity)
        self._wave = wave_size(host.count, sum(w.data.nbytes for w in weights) // host.count)
        self._unnoted: tuple[np.ndarray, Sequence[int]] | None = None

        matrices = [each.to_struct() for each in weights]
        for matrix, stack in zip(matrices, (host.gate_up, host.down), strict=True):
            place_rows([_weight(stack).panels])
            if stack.bias is not None:
                matrix.bias = float_pointer(stack.bias, *stack.bias.shape)
        # To the CPU's kernel each slot is a token that has chosen one expert.
        settings = host.hidden_size, host.activation, host.has_up, host.scales_input
        self._struct = structs.Experts(*matrices, host.count, 1, *settings)

    def adapt(self) -> None:
        """To the last step's choices. The host has time for it while the device is busy."""
        unnoted, self._unnoted = self._unnoted, None
        if self.copies is not None and unnoted is not None:
            self._popularity.note(*unnoted)
            for new, old in self._popularity.swaps(self.copies.place_of >= 0):
                self.copies.swap(new, old)
                self.counts.swaps += 1

    def divide(self, chosen: np.ndarray, lengths: Sequence[int]) -> tuple[list[int], np.ndarray]:
        """The experts to stream, and the slots that are left to the CPU, sorted by expert.

        `chosen` is [tokens, per token], for pieces of sequences with these lengths.
        """
        self._unnoted, numbers = (chosen, lengths), chosen.ravel()
        wanted = np.bincount(numbers, minlength=self.host.count)
        if len(wanted) > self.host.count:
            raise ValueError(f"The router chose experts outside 0 to {self.host.count - 1}.")
        if self.copies is not None:
            wanted[self.copies.place_of >= 0] = 0
        streamed = np.flatnonzero((wanted >= STREAMED_FROM_TOKENS) & self._uses_device)
        missed, wanted[streamed] = int(wanted.sum()), 0
        slots = np.flatnonzero(wanted[numbers])
        self.counts.hits += len(numbers) - missed
        self.counts.streamed += missed - len(slots)
        self.counts.on_cpu += len(slots)
        return streamed.tolist(), slots[numbers[slots].argsort()]

    def waves(self, streamed: list[int]) -> Iterator[list[int]]:
        return (streamed[at : at + self._wave] for at in range(0, len(streamed), self._wave))

    def run_on_cpu(self, rows: np.ndarray, slots: np.ndarray, output: torch.Tensor) -> None:
        """Each of `rows` is a token's input and its routing. `output` is [slots, hidden size]."""
        size, per_token = self.host.hidden_size, self.host.per_token
        tokens, ranks = np.divmod(slots, per_token)
        inputs = np.ascontiguousarray(rows[tokens, :size], np.float32)
        routing = np.empty((len(slots), 2), np.float32)
        routing[:, 0] = rows[tokens, size + ranks] if self.host.scales_input else 1
        routing[:, 1] = rows[tokens, size + per_token + ranks]
        arguments = inputs.ctypes.data, len(slots), routing.ctypes.data
        call("lowbit_run_experts", self._struct, *arguments, float_pointer(output, *inputs.shape))


@dataclass
class Offload:
    """What a module of experts on the CPU may use of its layer's device."""

    capacity: int = 0
    chunk_tokens: int = MOE_CHUNK_TOKENS
    # It outlives the plans, which an adapter or a changed setting replaces.
    cache: Transient = field(default_factory=Transient)

    def cache_for(self, host: Experts, device: torch.device) -> ExpertCache:
        known: Any = self.cache.value
        if known is None or (key_of(known.host, id), known.device) != (key_of(host, id), device):
            known = self.cache.value = None  # before the new one takes memory
            self.cache.value = ExpertCache(host, self.capacity, device)
        return self.cache.value  # type: ignore[no-any-return]


def offload_of(module: torch.nn.Module) -> Offload | None:
    return vars(module).get("_lowbit_offload")


def set_offload(module: torch.nn.Module, offload: Offload | None) -> None:
    vars(module).pop("_lowbit_offload", None)
    if offload is not None:
        vars(module)["_lowbit_offload"] = offload


def expert_caches(model: torch.nn.Module) -> list[ExpertCache]:
    offloads = filter(None, map(offload_of, model.modules()))
    return [each.cache.value for each in offloads if each.cache.value is not None]
