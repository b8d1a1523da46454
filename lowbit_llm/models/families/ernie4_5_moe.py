"""ERNIE 4.5's mixtures, which choose experts by a softmax plus a bias."""

from typing import Any

from ...kernels.structs import Pairing
from ..blocks.layers import serial_layer
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any) -> None:
    routing = {}
    if router := m.mlp.first("gate"):
        # The ops have no floor under the sum of the shares. The released one never binds.
        if router.norm_min > 1e-9:
            b.refuse(f"its moe_norm_min is {router.norm_min}")
        bias = router.moe_statics.e_score_correction_bias.flatten()
        routing = {"bias": bias, "epsilon": router.norm_min}
    serial_layer(b, m, routing=routing, pairing=Pairing.ADJACENT)


FAMILY = Family("ERNIE 4.5 21B-A3B and 300B-A47B", layer)
