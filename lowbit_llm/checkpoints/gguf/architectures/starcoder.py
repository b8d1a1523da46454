"""StarCoder2."""

from ..layout import Layout
from ..metadata import Metadata
from ..settings import layer_norms

_WINDOW = 4096  # of every release; the converter does not record it


def starcoder2(get: Metadata) -> Layout:
    settings = layer_norms(get, "norm_epsilon") | {
        "use_bias": get.has("ffn_up.bias"),
        "sliding_window": get("attention.sliding_window", _WINDOW) or None,
    }
    return Layout("starcoder2", settings, names={"ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"})


ARCHITECTURES = {"starcoder2": starcoder2}
MODEL_TYPES = ("starcoder2",)
