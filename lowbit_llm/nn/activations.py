"""transformers' activations that the kernels have too."""

from ..kernels.structs import Activation

_NATIVE = {
    "SiLU": Activation.SILU,
    "SiLUActivation": Activation.SILU,
    "GELUTanh": Activation.GELU_TANH,
    "NewGELUActivation": Activation.GELU_TANH,
}


def native_activation(module: object) -> Activation:
    name = type(module).__name__
    if name not in _NATIVE:
        raise ValueError(f"its activation, {name}, has no native version")
    return _NATIVE[name]
