"""What our Auto classes know and the quantizer needs: transformers hands it only its config."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from ..checkpoints.origin import Origin
from .texts import Document


@dataclass
class Placement:
    """The arguments of transformers' `from_pretrained` with these names."""

    device_map: Any = None
    max_memory: dict[Any, Any] | None = None
    offload_folder: str | None = None


@dataclass
class Request:
    origin: Origin
    calibration: dict[str, Document] | None = None
    # The state dict, if one of our readers made it from the checkpoint's files.
    tensors: dict[str, torch.Tensor] | None = None
    placement: Placement = field(default_factory=Placement)
    # The caller has chosen the config or its depth, and so may want only the first layers.
    may_cut_layers: bool = False
    # This process is a rank that will read only its share of the files.
    reads_a_share: bool = False


current_request: ContextVar[Request | None] = ContextVar("current_request", default=None)


@contextmanager
def requesting(request: Request | None) -> Iterator[None]:
    token = current_request.set(request)
    try:
        yield
    finally:
        current_request.reset(token)
