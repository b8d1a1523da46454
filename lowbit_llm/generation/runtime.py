"""What this package keeps with a model beside its modules, and what it expects of one."""

from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch
from torch import nn

from ..checkpoints.origin import Origin
from ..kernels.pages import CacheFormat
from ..nn.extend import Transient

Value = TypeVar("Value")


class LanguageModel(nn.Module):
    """Declares the members of a transformers model that decoding relies on."""

    config: Any
    generation_config: Any
    device: torch.device
    is_gradient_checkpointing: bool
    generate: Any
    get_decoder: Any
    get_input_embeddings: Any
    get_output_embeddings: Any


class Ranks(Protocol):
    """The processes over which `tp_plan` has split a model."""

    size: int

    def agreed(self, topic: str, own: Value) -> Value:
        """Rank 0's value, which must be JSON, for what depends on the clock, chance or machine."""


@dataclass
class Runtime:
    origin: Origin | None = None  # None if the weights are in float
    cache_format: CacheFormat | None = None  # None: transformers' own cache
    requires_backend: bool = False  # optimize_model="require"
    ranks: Ranks | None = None
    cache_bytes: int | None = None  # what a device map has left for the caches of sequences
    mtp_layer: Transient = field(default_factory=Transient)
    drafts_by_mtp: Transient = field(default_factory=Transient)  # unless a call says otherwise
    for_drafts: Transient = field(default_factory=Transient)  # made from an assistant's weights
    encoded_images: Transient = field(default_factory=Transient)
    weight_digests: Transient = field(default_factory=Transient)


def runtime_of(model: nn.Module) -> Runtime:
    """A wrapper that passes attributes through, as PEFT's does, shares its model's."""
    if not hasattr(model, "_lowbit_runtime"):
        vars(model)["_lowbit_runtime"] = Runtime()
    return model._lowbit_runtime  # type: ignore[return-value]


def origin_of(model: nn.Module) -> Origin:
    if (origin := runtime_of(model).origin) is None:
        raise ValueError("This model has no low-bit weights. Load it with load_in_4bit=True.")
    return origin
