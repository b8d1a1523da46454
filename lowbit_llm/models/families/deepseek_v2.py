"""DeepSeek-V2: latent attention, and softmax routing that may judge groups by their best expert."""

from typing import Any

from ...kernels.structs import Pairing
from ..blocks.latent import latent_attention
from ..blocks.layers import serial_layer
from ..builder import Builder
from ..family import Family


def layer(b: Builder, m: Any) -> None:
    is_grouped = b.config.topk_method == "group_limited_greedy"
    groups = {"best_of_group": 1} if is_grouped else {"groups": 1, "chosen_groups": 1}
    serial_layer(b, m, latent_attention, {"renormalize": False, **groups}, pairing=Pairing.ADJACENT)


FAMILY = Family("DeepSeek-V2, V2-Lite, Coder-V2", layer)
