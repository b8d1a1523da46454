"""Describes what stands before and after the fused layers: the embedding, the norm and the head."""

from typing import Any

import torch
from torch import nn

from ..devices.probe import NATIVE, backend_of
from ..kernels import structs
from ..kernels.layers import LayerStack
from ..kernels.library import float_pointer
from ..kernels.token_pass import TokenPass
from ..nn.layers import LowBitEmbedding, LowBitLinear
from ..nn.same_bits import SameBitsNorm, norm_epsilon
from .plan import has_hooks


def _acts_as(module: nn.Module, kind: type[nn.Module]) -> bool:
    return type(module).forward is kind.forward and "forward" not in vars(module)


def plain_token_pass(model: Any, stack: LayerStack) -> TokenPass | None:
    """None if one of those modules does more than its kernel, and so has to be called."""
    decoder = model.model
    embedding, norm, head = decoder.embed_tokens, decoder.norm, model.lm_head
    is_plain = (
        _acts_as(embedding, LowBitEmbedding)
        and _acts_as(norm, SameBitsNorm)
        and _acts_as(head, LowBitLinear)
        and not has_hooks([embedding, norm, head])
        and norm.weight.dtype == torch.float32
        and norm.weight.is_cpu
        and head.bias is None
        and not decoder._lowbit_family.logit_soft_cap
        and all(backend_of(module.parsed()) is NATIVE for module in (embedding, head))
    )
    if not is_plain:
        return None
    table, scale, output = embedding.parsed(), norm.weight.detach(), head.parsed()
    described_norm = structs.Norm(
        float_pointer(scale, stack.hidden_size), norm_epsilon(norm), norm._lowbit_weight_offset
    )
    return TokenPass(table.struct, stack, described_norm, output.struct, (table, scale, output))
