"""A Mamba2 mixer, from llama.cpp's layout to transformers'."""

from .layout import Settings
from .metadata import Metadata
from .steps import change

MAMBA2_STEPS = (
    change(lambda taps: taps[:, None], "ssm_conv1d.weight"),
    change(lambda rates: rates.float().neg().log(), "ssm_a"),
    change(lambda tensor: tensor.flatten(), "ssm_a", "ssm_d", "ssm_norm"),
)
_NAMES = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}


def mamba2_names(module: str) -> dict[str, str]:
    return {old: f"{module}.{new}" for old, new in _NAMES.items()}


def mamba2_settings(get: Metadata) -> Settings:
    """As the configs of Bamba, Granite and Falcon-H1 have them."""
    inner, heads = get("ssm.inner_size"), get("ssm.time_step_rank")
    return {
        "mamba_expand": max(inner // get("embedding_length"), 1),
        "mamba_n_heads": heads,
        "mamba_d_head": inner // heads,
        "mamba_n_groups": get("ssm.group_count"),
        "mamba_d_state": get("ssm.state_size"),
        "mamba_d_conv": get("ssm.conv_kernel"),
        "mamba_conv_bias": get.has("ssm_conv1d.bias"),
        "mamba_proj_bias": get.has("ssm_in.bias"),
    }
