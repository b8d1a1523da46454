"""Jais 2."""

from ..layout import Layout
from ..metadata import Metadata
from ..settings import layer_norms


def jais2(get: Metadata) -> Layout:
    biases = {"mlp_bias": get.has("ffn_up.bias")}
    return Layout("jais2", layer_norms(get, "layer_norm_eps") | biases)


ARCHITECTURES = {"jais2": jais2}
MODEL_TYPES = ("jais2",)
