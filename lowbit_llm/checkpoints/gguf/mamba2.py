"""A Mamba2 mixer, from llama.cpp's layout to transformers'."""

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
