"""Decides what goes to which GPU, and refuses what does not fit, before any weight moves."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import get_max_memory

from ..devices.memory import free_bytes, in_words
from ..executors.expert_cache import Offload
from ..kernels.chunks import MOE_CHUNK_TOKENS
from ..quantize.config import size_in_bytes
from .memory_needs import Layer, Needs, Stack, size_of, tensors_of

_SHARE_OF_FREE = 0.9  # the rest is for compiled kernels, graphs, and the allocator's gaps
_MOST_FOR_CACHE = 0.25
# The longer a chunk, the more tokens share the upload of an expert.
_HYBRID_CHUNKS = 4096, 2048, 1024, MOE_CHUNK_TOKENS

DeviceOf = Callable[[torch.Tensor], torch.device]


def indexed(device: Any) -> torch.device:
    """As its tensors name it: "cuda" becomes cuda:0."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise ValueError(
            f"torch cannot use the device {device!r} here ({reason}). `lowbit-llm info` lists "
            "the devices."
        ) from None


def usable_bytes(device: torch.device) -> int | None:
    free = free_bytes(device)
    return None if free is None else int(_SHARE_OF_FREE * free)


def _size(key: Any, value: Any) -> int:
    is_zero = not str(value).strip("0. KkMGiBb") and "0" in str(value)
    return 0 if is_zero else size_in_bytes(value, f"max_memory[{key!r}]") or 0


@dataclass
class Budget:
    gpus: dict[torch.device, int]
    cpu: int | None = None  # None: no limit
    kv_cache: int | None = None  # None: the usual allowance

    @classmethod
    def of(cls, max_memory: Mapping[Any, Any] | None) -> "Budget":
        """No GPU is asked for more than it has free."""
        sizes = {key: _size(key, value) for key, value in (max_memory or {}).items()}
        kv_cache = sizes.pop("kv_cache", None)
        if not sizes:
            found = get_max_memory().items()
            sizes = {key: int(_SHARE_OF_FREE * size) for key, size in found if key != "cpu"}
        cpu, _, gpus = sizes.pop("cpu", None), sizes.pop("disk", None), {}
        for key in sorted(filter(sizes.get, sizes), key=lambda key: (len(str(key)), str(key))):
            usable = usable_bytes(device := indexed(key))
            gpus[device] = sizes[key] if usable is None else min(usable, sizes[key])
        return cls(gpus, cpu, kv_cache)

    def cache_bytes(self, needs: Needs, layers: list[Layer]) -> int:
        """These layers' part of the allowance for caches."""
        usual, own = (sum(layer.cache_bytes for layer in each) for each in (needs.layers, layers))
        total = self.kv_cache or min(usual, int(_MOST_FOR_CACHE * sum(self.gpus.values())))
        return own and total * own // usual


def _fill(costs: list[int], rooms: dict[torch.device, int], evenly: bool) -> list[torch.device]:
    """The GPUs of the first layers, for as many as fit."""
    share = sum(costs) / max(1, sum(rooms.values())) if evenly else 1
    places: list[torch.device] = []
    for device, room in rooms.items():
        used = 0
        while len(places) < len(costs) and used <= share * room:
            if (used := used + costs[len(places)]) > room:
                break
            places.append(device)
    return _fill(costs, rooms, False) if evenly and len(places) < len(costs) else places


def _place_layers(
    needs: Needs, budget: Budget, strategy: str, is_hybrid: bool
) -> tuple[torch.device | None, list[torch.device]]:
    """The GPU of everything outside the layers, if one has room, and those of the first layers."""
    offloaded = [stack for layer in needs.layers for stack in layer.stacks if is_hybrid]
    buffers = needs.buffer_bytes(MOE_CHUNK_TOKENS, offloaded)
    rooms = {device: max(0, size - buffers) for device, size in budget.gpus.items()}
    home = next((device for device, room in rooms.items() if room >= needs.rest_bytes), None)
    if home is not None:
        rooms[home] -= needs.rest_bytes
    costs = [
        size_of(layer.dense)
        + budget.cache_bytes(needs, [layer])
        + sum(stack.nbytes for stack in layer.stacks if not is_hybrid)
        for layer in needs.layers
    ]
    first = next(iter(rooms))
    if strategy == "balanced_low_0":
        rooms[first] = rooms.pop(first)  # it is filled last
    # One GPU is quicker than several. Experts are cached in what is left on each.
    spreads = strategy == "auto" and (is_hybrid or sum(costs) > rooms[first])
    return home, _fill(costs, rooms, spreads or strategy == "balanced")


def choose_device_map(needs: Needs, budget: Budget, strategy: str) -> dict[str, Any] | None:
    """None, with a warning, if the GPUs can take nothing that is worth it."""
    stacks = [stack for layer in needs.layers for stack in layer.stacks]
    home, places = _place_layers(needs, budget, strategy, False)
    is_hybrid = False
    if stacks and len(places) < len(needs.layers):
        hybrid = _place_layers(needs, budget, strategy, True)
        if is_hybrid := len(hybrid[1]) > len(places):
            home, places = hybrid
    if not places and (needs.layers or home is None):
        sizes = ", ".join(f"{device} has {in_words(size)}" for device, size in budget.gpus.items())
        first = sum(size_of(each.dense) for each in needs.layers[:1])
        warnings.warn(
            f"The model stays on the CPU: {sizes} for it. Buffers take "
            f"{in_words(needs.buffer_bytes(MOE_CHUNK_TOKENS))}, the weights outside the layers "
            f"{in_words(needs.rest_bytes)}, and the first layer {in_words(first)} and its cache.",
            stacklevel=2,
        )
        return None
    left = float("inf") if budget.cpu is None else budget.cpu

    def on_host(size: int) -> str:
        nonlocal left
        left -= size
        return "cpu" if left >= 0 else "disk"

    device_map: dict[str, Any] = {"": home or on_host(needs.rest_bytes)}
    for layer, device in zip(needs.layers, places, strict=False):
        device_map |= {} if device == home else {layer.name: device}
    for layer in needs.layers[len(places) :]:
        device_map[layer.name] = on_host(size_of(layer.dense) + sum(s.nbytes for s in layer.stacks))
    for layer in needs.layers[: len(places) * is_hybrid]:
        device_map |= {stack.name: on_host(stack.nbytes) for stack in layer.stacks}
    return device_map


class Share:
    """A GPU's part of a model."""

    def __init__(self, needs: Needs, device: torch.device, device_of: DeviceOf) -> None:
        self._needs, self.device = needs, device
        self.tensors = [each for each in needs.tensors if device_of(each) == device]
        self.layers = [layer for layer in needs.layers if device_of(layer.dense[0]) == device]
        self.offloaded = [
            stack
            for layer in self.layers
            for stack in layer.stacks
            if device_of(tensors_of(stack.module)[0]).type == "cpu"
        ]

    def _buffer_bytes(self, chunk_tokens: int = MOE_CHUNK_TOKENS) -> int:
        return self._needs.buffer_bytes(chunk_tokens, self.offloaded)

    def require_room(self, released: int = 0) -> None:
        """`released` bytes of the GPU will be freed first."""
        arriving = size_of(each for each in self.tensors if each.device != self.device)
        free, buffers = free_bytes(self.device), self._buffer_bytes()
        if arriving and free is not None and arriving + buffers > free + released:
            raise MemoryError(
                f"{self.device} has {in_words(free + released)} free, and needs "
                f"{in_words(arriving)} for weights and {in_words(buffers)} for buffers, besides "
                'the KV cache. No weight was moved. Load the model with device_map="auto" '
                "(--device auto), which leaves on the CPU what does not fit."
            )

    def divide_rest(self, budget: Budget) -> tuple[list[tuple[Stack, Offload]], int]:
        """What each module of experts gets, and the bytes that are still left over then."""
        fixed = size_of(self.tensors) + budget.cache_bytes(self._needs, self.layers)
        spare = max(0, budget.gpus.get(self.device, 0) - fixed - self._buffer_bytes())
        if not self.offloaded:
            return [], spare
        extra = {size: self._buffer_bytes(size) - self._buffer_bytes() for size in _HYBRID_CHUNKS}
        chunk_tokens = next(size for size in _HYBRID_CHUNKS if extra[size] <= spare // 4)
        spare -= extra[chunk_tokens]
        wanted, offloads = sum(stack.nbytes for stack in self.offloaded), []
        for stack in self.offloaded:
            # Each gets the same part of its experts, and leaves what it cannot use to the next.
            capacity = min(stack.count, stack.count * spare // wanted)
            spare, wanted = spare - capacity * stack.nbytes // stack.count, wanted - stack.nbytes
            offloads.append((stack, Offload(capacity, chunk_tokens)))
        return offloads, spare
