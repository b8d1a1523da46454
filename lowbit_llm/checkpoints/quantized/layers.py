"""Finds the quantized layers among a checkpoint's tensors, and the reader for each."""

from collections import defaultdict
from collections.abc import Callable

import torch

from ...nn.sources import ExpertsSource
from ..files import is_out_of_memory
from ..leftovers import Recorded, UnsupportedError, any_of, listed, unsupported
from .floats import read_bitsandbytes, read_fp4, read_fp8, read_mxfp4_experts
from .grouped import Layer
from .integers import read_awq, read_gptq, read_integers
from .settings import Settings

# For rounding activations or the cache, which we do in our own way, or left from calibration.
_HARMLESS = any_of(r"""
    (input|output|activation|q|k|v|kv|prob)_((global_)?scale(_inv|_ub)?|zero_point) [kv]_bias
    weight_shape _?amax
""")
_WEIGHT_NAMES = {"weight", "weight_packed", "qweight"}
_DESCRIBES_A_WEIGHT = any_of(r"weight[_.].* qzeros scales g_idx pre_quant_scale")
_READ_ERRORS = (ValueError, LookupError, AttributeError, TypeError, RuntimeError, ArithmeticError)


def _reader_of(
    layer: Layer, settings: Settings
) -> Callable[[Layer, Settings], torch.Tensor] | None:
    if "qweight" in layer:
        return (
            read_awq
            if "awq" in f"{settings['quant_method']} {settings.get('packing_format')}"
            else read_gptq
        )
    if any("quant_state" in name for name in layer):
        return read_bitsandbytes
    dtype = getattr(layer.get("weight_packed", layer.get("weight")), "dtype", torch.float32)
    if dtype in (torch.uint8, torch.float4_e2m1fn_x2):
        return read_fp4
    if dtype.is_floating_point:
        return read_fp8 if dtype.itemsize == 1 else None
    return read_integers


def _read_matrix(tensors: Layer, settings: Settings) -> Layer:
    """With one `weight` in place of the tensors that hold it. Others, such as a bias, stay."""
    layer = Recorded(tensors)
    if (read := _reader_of(tensors, settings)) is None:
        # compressed-tensors can also store a weight in float, beside the scales that it found.
        is_dense = settings.get("format") == "dense" or (
            settings.get("quantization_status", "compressed") != "compressed"
        )
        rest = layer.leftovers(_HARMLESS)
        return {n: t for n, t in rest.items() if not (is_dense and n.startswith("weight_"))}
    weight, rest = read(layer, settings), layer.leftovers(_HARMLESS)
    if (zeros := rest.get("weight_zero_point")) is not None and not zeros.float().any():
        del rest["weight_zero_point"]
    if unused := [name for name in rest if _DESCRIBES_A_WEIGHT.fullmatch(name) or name == "weight"]:
        raise UnsupportedError(f"it has {listed(unused)}, of which its layout makes no use")
    return rest | {"weight": weight}


def _read_stack(layer: Layer, stack: str, settings: Settings) -> torch.Tensor:
    """Takes from `layer` a stack [experts, ...] with its scales, and reads it expert by expert."""
    parts = {}
    for name in [n for n in layer if f"{n}_".startswith(f"{stack}_") and n != f"{stack}_bias"]:
        # Either "gate_up_proj_scale" or "gate_up_proj_weight_scale".
        suffix, tensor = name.removeprefix(stack).removeprefix("_weight"), layer.pop(name)
        if not _HARMLESS.fullmatch(suffix[1:]) and suffix != "_shape":
            parts[f"weight{suffix}"] = tensor
    count = len(parts["weight"])
    if odd := [name for name, t in parts.items() if t.numel() > 1 and len(t) != count]:
        raise ValueError(f"the {odd[0]} of its {stack} is not one for each of {count} experts")
    experts = (
        {name: t if t.numel() == 1 else t[index] for name, t in parts.items()}
        for index in range(count)
    )
    return ExpertsSource.of([[_read_matrix(each, settings)["weight"]] for each in experts])


def _read_layer(layer: Layer, settings: Settings) -> Layer:
    for stack in [name.removesuffix("_blocks") for name in layer if name.endswith("_blocks")]:
        parts = layer.pop(f"{stack}_blocks"), layer.pop(f"{stack}_scales")
        layer[stack] = read_mxfp4_experts(*parts, stack == "gate_up_proj")
    stacks = [
        name
        for name, tensor in layer.items()
        if tensor.dim() == 3
        and tensor.element_size() == 1
        and (name == "weight" or name.endswith("_proj"))
    ]
    for stack in stacks:
        layer[stack] = _read_stack(layer, stack, settings)
    return _read_matrix(layer, settings) if layer.keys() & _WEIGHT_NAMES else layer


def read_quantized(
    tensors: dict[str, torch.Tensor], settings: Settings, source: str
) -> dict[str, torch.Tensor]:
    """The checkpoint's tensors, with each quantized layer's replaced by one `weight`.

    Tensors that no reader knows are passed on, for the model to take or to refuse.
    """
    layers: dict[str, Layer] = defaultdict(dict)
    for name, tensor in tensors.items():
        module = name.partition(".weight.")[0] if ".weight." in name else name.rpartition(".")[0]
        layers[module][name[len(module) :].lstrip(".")] = tensor
    state: dict[str, torch.Tensor] = {}
    for module, layer in layers.items():
        try:
            layer = _read_layer(layer, settings)
        except UnsupportedError as error:
            raise unsupported(f"{module} from {source}", error) from None
        except _READ_ERRORS as error:
            if is_out_of_memory(error):
                raise
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"Cannot read {module} from {source}: {problem}. Download the model again, "
                "or load the original float model."
            ) from None
        state |= {f"{module}.{name}".lstrip("."): tensor for name, tensor in layer.items()}
    return state
