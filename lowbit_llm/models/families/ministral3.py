"""Ministral 3: Mistral whose queries grow with their position."""

from functools import partial
from typing import Any

import torch

from ..blocks.layers import windowed_layer
from ..family import Family


def query_scale(config: Any, positions: torch.Tensor) -> torch.Tensor:
    rope = config.rope_parameters
    lengths = torch.floor(positions / rope["original_max_position_embeddings"])
    return 1 + rope["llama_4_scaling_beta"] * torch.log(1 + lengths)  # type: ignore[no-any-return]


FAMILY = Family(
    "Ministral 3, Devstral 2",
    partial(windowed_layer, scales_by_position=True),
    query_scale=query_scale,
)
