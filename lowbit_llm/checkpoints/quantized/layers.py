"""Finds the quantized layers among a checkpoint's tensors, and the reader for each."""

from collections import defaultdict
from collections.abc import Callable

import torch

from .floats import read_bitsandbytes, read_fp4, read_fp8, read_mxfp4_experts
from .grouped import Layer, Settings
from .integers import read_awq, read_gptq, read_integers

METHODS = (
    "gptq",
    "awq",
    "auto-round",
    "compressed-tensors",
    "modelopt",
    "mxfp4",
    "bitsandbytes",
    "fp8",
)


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
    if dtype.is_floating_point:
        return read_fp8 if dtype.itemsize == 1 else None
    return read_fp4 if dtype == torch.uint8 else read_integers


def check_settings(settings: Settings, source: str) -> None:
    problem = None
    if settings.get("quant_method") not in METHODS:
        problem = f"is quantized with {settings.get('quant_method')}"
    elif (settings.get("transform_config") or {}).get("config_groups"):
        problem = "has rotations in its transform_config"
    elif (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        problem = "is stored sparse"
    elif settings.get("load_in_8bit"):
        problem = "is in bitsandbytes' 8-bit format"
    if problem:
        raise ValueError(
            f"{source} {problem}, which lowbit_llm does not read. Load the original float model."
        )


def read_quantized(
    tensors: dict[str, torch.Tensor], settings: Settings, source: str
) -> dict[str, torch.Tensor]:
    """The checkpoint's tensors, with each quantized layer's replaced by one `weight`."""
    layers: dict[str, Layer] = defaultdict(dict)
    for name, tensor in tensors.items():
        module = name.partition(".weight.")[0] if ".weight." in name else name.rpartition(".")[0]
        layers[module][name[len(module) :].lstrip(".")] = tensor
    state: dict[str, torch.Tensor] = {}
    for module, layer in layers.items():
        try:
            if read := _reader_of(layer, settings):
                if "pre_quant_scale" in layer:
                    raise ValueError("it scales its inputs in a way that is not supported")
                layer = {"weight": read(layer, settings)} | {
                    n: layer[n] for n in ("bias",) if n in layer
                }
            for stack in [
                name.removesuffix("_blocks") for name in layer if name.endswith("_blocks")
            ]:
                parts = layer.pop(f"{stack}_blocks"), layer.pop(f"{stack}_scales")
                layer[stack] = read_mxfp4_experts(*parts, stack == "gate_up_proj")
        except (
            ValueError,
            LookupError,
            AttributeError,
            TypeError,
            RuntimeError,
            ArithmeticError,
        ) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"Cannot read {module} from {source}: {problem}. Download the model again, "
                "or load the original float model."
            ) from None
        # Scales for an 8-bit cache do not apply to ours.
        state |= {
            f"{module}.{n}".lstrip("."): t
            for n, t in layer.items()
            if n not in ("k_scale", "v_scale")
        }
    return state
