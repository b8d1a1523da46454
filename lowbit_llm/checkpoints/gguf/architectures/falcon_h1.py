"""Falcon-H1. The converter folds its many multipliers into the weights."""

from ..layout import Layout
from ..mamba2 import MAMBA2_STEPS, mamba2_names, mamba2_settings
from ..metadata import Metadata

_NAMES = {
    "ffn_norm": "pre_ff_layernorm.weight",  # the file gives this tensor no ending
    **mamba2_names("mamba"),
}


def falcon_h1(get: Metadata) -> Layout:
    settings = mamba2_settings(get) | {
        "mamba_d_ssm": get("ssm.inner_size"),
        "mamba_rms_norm": get.has("ssm_norm.weight"),
        "mamba_norm_before_gate": False,
        "projectors_bias": get.has("ssm_out.bias"),
        "mlp_bias": get.has("ffn_up.bias"),
    }
    modules = {"mlp": "feed_forward", "norm": "final_layernorm"}
    return Layout("falcon_h1", settings, MAMBA2_STEPS, _NAMES, modules)


ARCHITECTURES = {"falcon-h1": falcon_h1}
MODEL_TYPES = ("falcon_h1",)
