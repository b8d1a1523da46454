"""From a low-bit model back to a stock one."""

import copy
from typing import Any, TypeVar

import torch
from torch import nn

from ..nn.extend import restore
from ..nn.mapped_table import mapped_tables
from ..nn.packed_module import HoldsPacked

Model = TypeVar("Model", bound=nn.Module)


def unpack_in_place(model: Any) -> None:
    floats: dict[int, tuple[nn.Parameter, nn.Parameter]] = {}  # tied modules stay tied
    for module in [module for module in model.modules() if isinstance(module, HoldsPacked)]:
        packed = {name: module._parameters[name] for name in module.packed_weights()}
        for name, parameter in packed.items():
            if id(parameter) not in floats:
                floats[id(parameter)] = parameter, nn.Parameter(module.unpacked(name))  # type: ignore[assignment]
        module._parameters.update({name: floats[id(each)][1] for name, each in packed.items()})
    for module in map(model.get_submodule, mapped_tables(model)):
        module.weight = nn.Parameter(module.weight.materialize())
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
    packed = [parameter for parameter in model.parameters() if parameter.dtype == torch.int8]
    stock = copy.deepcopy(model, {id(parameter): parameter for parameter in packed})
    unpack_in_place(stock)
    return stock
