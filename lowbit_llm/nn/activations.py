"""transformers' activations that the kernels have too."""

from ..kernels.structs import Activation

# By the name of a module's class, of a function, or in a config.
_NATIVE = {
    **dict.fromkeys(("SiLU", "SiLUActivation", "silu", "swish"), Activation.SILU),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation", "FastGELUActivation"), Activation.GELU_TANH),
    "GELUActivation": Activation.GELU,
    "ReLU": Activation.RELU,
    "ReLUSquaredActivation": Activation.RELU_SQUARED,
    "sigmoid": Activation.SIGMOID,
}


def native_activation(function: object) -> Activation:
    name = function if isinstance(function, str) else getattr(function, "__name__", None)
    name = name or type(function).__name__
    if name not in _NATIVE:
        raise ValueError(f"its activation, {name}, has no native version")
    return _NATIVE[name]
