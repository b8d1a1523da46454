"""MiniMax-M2."""

from ..layout import Layout
from ..metadata import Metadata
from ..settings import SIGMOID, experts, partial_rope


def minimax_m2(get: Metadata) -> Layout:
    get.require("expert_weights_norm", True)
    settings = experts(get, "num_local_experts", SIGMOID) | partial_rope(get)
    return Layout("minimax_m2", settings, names={"exp_probs_b.bias": "mlp.e_score_correction_bias"})


ARCHITECTURES = {"minimax-m2": minimax_m2}
MODEL_TYPES = ("minimax_m2",)
