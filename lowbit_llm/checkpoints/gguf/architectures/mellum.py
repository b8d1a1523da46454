"""Mellum 2."""

from ..layout import Layout
from ..metadata import Metadata
from ..settings import mlp_layer_types, prediction_layers, rope_by_layer_type, windows
from .qwen import routed_experts


def mellum(get: Metadata) -> Layout:
    settings = routed_experts(get) | windows(get, 4)
    settings |= {
        "rope_parameters": rope_by_layer_type(get),
        "mlp_layer_types": mlp_layer_types(get),
        "num_mtp_layers": prediction_layers(get) or None,
    }
    return Layout("mellum", settings)


ARCHITECTURES = {"mellum": mellum}
MODEL_TYPES = ("mellum",)
