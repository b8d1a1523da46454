"""Reads one decoder layer through its family's facts into the struct that the kernels run."""

from typing import Any

from torch import nn

from ..devices.probe import NATIVE, backend_of
from ..kernels import structs
from ..kernels.adapters import describe_adapter
from ..kernels.attention import describe_attention
from ..kernels.layers import check_layer
from ..kernels.library import float_pointer
from ..kernels.pages import PageShape
from ..nn.activations import native_activation
from ..nn.experts import LowBitExperts
from ..nn.extend import stock_class
from ..nn.layers import LowBitLinear
from ..nn.same_bits import norm_epsilon
from .adapters import is_lora, lora_factors
from .family import Family


def is_stock(module: nn.Module) -> bool:
    """Whether its class comes from the libraries whose behaviour the family files state."""
    return stock_class(module).__module__.startswith(("transformers.", "torch."))


def rotary_kinds(config: Any, family: Family) -> list[str | None]:
    """The layer types that have a rotary table each."""
    return sorted(set(config.layer_types)) if family.rotary_per_layer_type else [None]


def describe_layer(
    layer: nn.Module, index: int, config: Any, family: Family, shape: PageShape
) -> tuple[structs.Layer, list[Any]]:
    """The struct, and the tensors that it points to. ValueError says why there is none."""
    tensors: list[Any] = []

    def part(path: str) -> Any:
        try:
            return layer.get_submodule(path)
        except AttributeError:
            raise ValueError(f"it has no {path}") from None

    def matrix(path: str) -> structs.Matrix:
        linear, factors = part(path), None
        if is_lora(linear):
            linear, factors = linear.base_layer, lora_factors(linear)
        if not isinstance(linear, LowBitLinear):
            raise ValueError(f"its {path} is not low-bit")
        weight, bias = linear.parsed(), linear._parameters["bias"]
        if backend_of(weight) is not NATIVE:
            raise ValueError(f"its {path} runs on the {backend_of(weight).name} back end")
        tensors.extend([weight] if bias is None else [weight, bias.detach()])
        described = weight.to_struct(bias)
        if factors is not None:
            described.adapter, pointed_to = describe_adapter(described, *factors)
            tensors.extend(pointed_to)
        return described

    def norm(path: str | None, width: int) -> structs.Norm:
        if path is None:
            return structs.Norm()
        module = part(path)
        if not type(module).__name__.endswith("RMSNorm") or module.weight is None:
            raise ValueError(f"its {path} is not a weighted RMS norm")
        tensors.append(module.weight.detach())
        pointer = float_pointer(module.weight, width)
        return structs.Norm(pointer, norm_epsilon(module), family.norm_weight_offset)

    def feed_forward() -> dict[str, Any]:
        if family.renormalizes is None or family.experts not in dict(layer.named_modules()):
            return {
                "gate_up": tuple(map(matrix, family.gate_up)),
                "gate_up_count": len(family.gate_up),
                "down": matrix(family.down),
                "activation": native_activation(part(family.activation)),
            }
        router, module = part(family.router), part(family.experts)
        if not isinstance(module, LowBitExperts):
            raise ValueError(f"its {family.experts} are not low-bit")
        experts, pointed_to = module.describe(router.top_k)
        tensors.extend([pointed_to, router.weight.detach()])
        pointer = float_pointer(router.weight, experts.count, config.hidden_size)
        return {"router": structs.Router(pointer, family.renormalizes(router)), "experts": experts}

    for path, module in layer.named_modules():
        is_adapted = is_lora(module) and path in family.projections
        if not (is_stock(module) or is_adapted) or "forward" in vars(module):
            raise ValueError(f"its {path or 'forward'} has been replaced or wrapped")
    if elsewhere := [tensor.device for tensor in layer.parameters() if not tensor.is_cpu]:
        raise ValueError(f"it is on {elsewhere[0]}")
    attention, hidden_size = part("self_attn"), config.hidden_size
    if not attention.is_causal:
        raise ValueError("its attention is not causal")
    soft_cap = getattr(config, family.attention_soft_cap) if family.attention_soft_cap else None
    kind = config.layer_types[index] if family.rotary_per_layer_type else None

    described = structs.Layer(
        attention_norm=norm(family.attention_norm, hidden_size),
        query_norm=norm(family.query_norm, shape.head_size),
        key_norm=norm(family.key_norm, shape.head_size),
        attention_output_norm=norm(family.attention_output_norm, hidden_size),
        mlp_norm=norm(family.mlp_norm, hidden_size),
        mlp_output_norm=norm(family.mlp_output_norm, hidden_size),
        qkv=tuple(map(matrix, family.qkv)),
        attention_output=matrix(family.attention_output),
        qkv_count=len(family.qkv),
        attention=describe_attention(
            shape,
            index,
            config.num_attention_heads,
            attention.scaling,
            family.window(attention) or 0,
            soft_cap or 0,
        ),
        rotary_table=rotary_kinds(config, family).index(kind)
        if family.uses_rotary(attention)
        else -1,
        rotary_interleaved=family.rotary_interleaved,
        **feed_forward(),
    )
    check_layer(described, hidden_size)
    return described, tensors
