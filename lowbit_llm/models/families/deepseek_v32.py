"""DeepSeek-V3.2: DeepSeek-V3 with an indexer that chooses each query's keys."""

from functools import partial
from typing import Any

from ...kernels.structs import Pairing
from ..blocks.indexers import token_indexer
from ..blocks.latent import latent_attention
from ..blocks.layers import serial_layer
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any, index_pairing: Pairing = Pairing.HALVES) -> None:
    indexer = partial(token_indexer, b, module=m.self_attn.indexer, pairing=index_pairing)
    serial_layer(b, m, latent_attention, pairing=Pairing.ADJACENT_TO_HALVES, indexer=indexer)


FAMILY = Family("DeepSeek-V3.2", layer)
