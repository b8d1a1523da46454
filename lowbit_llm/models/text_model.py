"""A fused decoder with its embedding and head: from token ids to logits in one list of ops."""

from typing import Any

import torch
from torch import nn

from ..devices.probe import NATIVE, backend_of
from ..kernels.structs import HIDDEN_BUFFER, LOGITS_BUFFER
from ..nn.extend import stock_class
from ..nn.layers import LowBitEmbedding, LowBitLinear
from ..nn.packed_module import PackedModule
from ..nn.same_bits import SameBitsNorm, norm_epsilon
from ..ops import definitions as ops
from ..ops.lowering import Segment
from ..ops.native import NativeProgram
from .builder import is_stock
from .decoder import FusedDecoder
from .plan import has_hooks


def _acts_as(module: nn.Module, kind: type[nn.Module]) -> bool:
    is_own = type(module).forward is kind.forward and "forward" not in vars(module)
    return is_own and not has_hooks([module])


def _as_linear(module: PackedModule, name: str) -> ops.Linear:
    if backend_of(weight := module.parsed()) is not NATIVE:
        raise ValueError(f"its {name} runs on the {backend_of(weight).name} back end")
    return ops.Linear(name, weight.rows, weight.columns, weight, module._parameters.get("bias"))


def _embedding_op(decoder: Any, hidden: ops.Slice) -> ops.Op:
    embedding, scale = decoder.embed_tokens, decoder._lowbit_fusion.family.embedding_scale
    is_scaled = scale is not None and hasattr(embedding, scale) and is_stock(embedding)
    acts_as = stock_class(embedding) if is_scaled else LowBitEmbedding
    if not isinstance(embedding, LowBitEmbedding) or not _acts_as(embedding, acts_as):
        raise ValueError("its embedding does more than look rows up")
    factor = getattr(embedding, scale) if is_scaled else None
    return ops.Embed(_as_linear(embedding, "embedding"), factor, hidden)


def _head_op(decoder: Any, head: Any, hidden: ops.Slice) -> ops.Op:
    if not (_acts_as(decoder.norm, SameBitsNorm) and _acts_as(head, LowBitLinear)):
        raise ValueError("its final norm or its head does more than its op")
    norm = ops.Norm(
        decoder.norm.weight, norm_epsilon(decoder.norm), decoder.norm._lowbit_weight_offset
    )
    weight = _as_linear(head, "head")
    return ops.Project(hidden, norm, (weight,), ops.Slice(LOGITS_BUFFER, 0, weight.rows))


def _segment_or_none(make_op: Any, *arguments: Any) -> list[Segment]:
    """Without one, the module is called. That gives the same bits, a little later."""
    try:
        return [Segment([make_op(*arguments)])]
    except ValueError:
        return []


class TextModel:
    def __init__(self, decoder: FusedDecoder, head: nn.Module, soft_cap: float | None) -> None:
        self.decoder, self.head, self.soft_cap = decoder, head, soft_cap
        self.plan = decoder.fusion_plan()
        if self.plan.program is None:
            raise ValueError("The model was changed in the middle of a reply. Ask again.")
        hidden = ops.Slice(HIDDEN_BUFFER, 0, self.plan.program.hidden_size)
        self._embedding = _segment_or_none(_embedding_op, decoder, hidden)
        body = [*self._embedding, *self.plan.segments.values()]
        end = _segment_or_none(_head_op, decoder, head, hidden)
        self.layers = NativeProgram(body, self.plan.layout)
        self.with_head = NativeProgram(body + end, self.plan.layout) if end else None
        self._first_weight = next(decoder.parameters()).detach()
        self._address = self._first_weight.data_ptr()

    def has_moved(self) -> bool:
        """Sending a model to another process moves all its tensors to shared memory."""
        return self._first_weight.data_ptr() != self._address

    def embed(self, ids: list[int]) -> torch.Tensor | None:
        """None if the programs begin with the embedding."""
        if self._embedding:
            return None
        return self.decoder.embed_tokens(torch.tensor([ids]))[0].float().clone()  # type: ignore[no-any-return]


def fused_text_model(model: Any) -> TextModel | None:
    """None if something would notice that the forwards around the layers are skipped."""
    head, outer = getattr(model, "lm_head", None), getattr(model, "model", None)
    decoder = getattr(outer, "language_model", outer)
    if not isinstance(decoder, FusedDecoder) or head is None:
        return None
    family, skipped = decoder._lowbit_fusion.family, list[Any]((model, outer, decoder))
    if decoder is not outer and model.config.model_type not in family.wrappers:
        return None
    author = next(cls for cls in type(model).__mro__ if "forward" in vars(cls))
    stock = author.__module__.startswith("transformers.") and all(map(is_stock, skipped[1:]))
    wrapped = any(
        {"forward", "prepare_inputs_for_generation"} & vars(each).keys() for each in skipped
    )
    watched = has_hooks([*skipped, decoder.rotary_emb, decoder.embed_tokens, head])
    if not stock or wrapped or watched or decoder.settings_problem({}):
        return None
    plan = decoder.fusion_plan()
    with torch.no_grad():
        if plan.program is None or any(plan.reasons_now()) or plan.layers_have_hooks():
            return None
    decoder._lowbit_fusion.last_reasons.value = None
    is_capped = family.logit_soft_cap and decoder is outer
    return TextModel(
        decoder, head, getattr(model.config, family.logit_soft_cap or "") if is_capped else None
    )
