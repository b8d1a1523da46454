"""Command R: attention beside the MLP after one layer norm, and scaled logits."""

from functools import partial

from ...kernels.structs import Pairing
from ..blocks.layers import parallel_layer
from ..family import Family

FAMILY = Family(
    "Command R, Command R+, Aya 23, Aya Expanse",
    partial(parallel_layer, pairing=Pairing.ADJACENT),
    logits=lambda config, logits: logits * config.logit_scale,
    rotary_repeats="adjacent",
)
