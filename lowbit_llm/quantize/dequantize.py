"""From a low-bit model back to a stock one."""

import copy
from typing import Any, TypeVar

from torch import nn

from ..nn.extend import restore
from ..nn.packed_module import PackedModule

Model = TypeVar("Model", bound=nn.Module)


def unpack_in_place(model: Any) -> None:
    floats: dict[int, nn.Parameter] = {}  # tied modules stay tied
    packed = [(m, m._parameters["weight"]) for m in model.modules() if isinstance(m, PackedModule)]
    for module, parameter in packed:
        if id(parameter) not in floats:
            floats[id(parameter)] = nn.Parameter(module.weight.materialize())
        module.weight = floats[id(parameter)]  # type: ignore[misc, assignment]
    for module in model.modules():
        restore(module)
        for name in ("is_quantized", "quantization_method", "hf_quantizer"):
            vars(module).pop(name, None)
        if hasattr(getattr(module, "config", None), "quantization_config"):
            del module.config.quantization_config
    model.requires_grad_(True)


def dequantize(model: Model) -> Model:
    """A new, stock float32 model that holds the rounded weights of `model`.

    It computes with transformers' own code, so it shows what rounding the weights alone does.
    """
    packed = [m._parameters["weight"] for m in model.modules() if isinstance(m, PackedModule)]
    stock = copy.deepcopy(model, {id(parameter): parameter for parameter in packed})
    unpack_in_place(stock)
    return stock
