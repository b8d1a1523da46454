"""nanochat: weightless norms, also of the embeddings, and RoPE that turns the other way."""

from functools import partial
from typing import Any

from ...kernels.structs import Pairing
from ..blocks.attention import turn_before_norms
from ..blocks.layers import serial_layer
from ..builder import Builder
from ..family import Family, capped


def layer(b: Builder, m: Any) -> None:
    turn = partial(turn_before_norms, pairing=Pairing.HALVES, is_backward=True)
    serial_layer(b, m, prepare=turn, pairing=None)


FAMILY = Family(
    "nanochat",
    layer,
    start=lambda decoder, embeddings: decoder.norm(embeddings),
    logits=lambda config, logits: capped(logits, config.final_logit_softcapping),
)
