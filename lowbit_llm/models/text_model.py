"""A fused decoder with its embedding and head: from token ids to logits in one list of ops."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ..devices.probe import backend_of, executor_on
from ..kernels.structs import HIDDEN_BUFFER
from ..nn.extend import stock_class
from ..nn.layers import LowBitEmbedding, LowBitLinear
from ..ops.definitions import Embed
from ..ops.lowering import Segment, Site
from ..ops.operands import Linear, Slice
from ..ops.program import Ahead, RotaryTables, Span
from ..ops.trees import key_of
from ..state.layout import Layout
from .builder import Common, is_stock
from .decoder import FusedDecoder
from .family import Inputs
from .fused_rows import FusedRows, output_segment
from .plan import has_hooks
from .vision_wrappers import VISION_WRAPPERS
from .watch import Watched

# Multimodal model types that, given only text, are their decoder and the head of its family.
_WRAPPERS = {
    *VISION_WRAPPERS,
    *("glm4v", "glm4v_moe", "kimi_k25", "llama4", "muse_glimmer", "qwen2_5_vl", "qwen2_vl"),
}


def _acts_as(module: nn.Module, kind: type[nn.Module]) -> bool:
    is_own = type(module).forward is kind.forward and "forward" not in vars(module)
    return is_own and not has_hooks(module.modules())


def _device_of(module: nn.Module) -> torch.device:
    return next(module.parameters(), torch.empty(0)).device


def _identity(leaf: object) -> int:
    return leaf.data_ptr() if isinstance(leaf, torch.Tensor) else id(leaf)


class TextModel:
    """Where the embedding or the head has no op, its module is called, with the same bits."""

    def __init__(self, decoder: FusedDecoder, head: nn.Module, config: Any) -> None:
        """`config` is the whole model's."""
        self.decoder, self.head, self.config = decoder, head, config
        self.plan = plan = decoder.fusion_plan()
        if plan.program is None:
            raise ValueError("The model was changed in the middle of a reply. Ask again.")
        self._embedding = decoder.get_submodule(plan.family.embedding)
        self._final = decoder.get_submodule(plan.family.final)
        self._hidden_size, layers = plan.program.hidden_size, [*plan.segments.values()]
        first, last = self._embedding_segments(), self._head_segments()
        self._looks_up_ids, self._has_head = bool(first), bool(last)
        # A device's programs are worth keeping, for their captured graphs.
        key = [[key_of(op, _identity) for each in end for op in each.ops] for end in (first, last)]
        if plan.with_ends is None or plan.with_ends[0] != key:
            programs = {
                (from_ids, with_head): plan.program_of(first * from_ids + layers + last * with_head)
                for from_ids in {False, self._looks_up_ids}
                for with_head in {False, self._has_head}
            }
            plan.with_ends = key, programs
        # By whether they start from token ids, and whether they end with the head.
        self.programs = plan.with_ends[1]
        self._first_weight = next(decoder.parameters()).detach()
        self._address = self._first_weight.data_ptr()

    def _embedding_segments(self) -> list[Segment]:
        embedding, family = self._embedding, self.plan.family
        scale = (
            getattr(embedding, family.embedding_scale or "", None) if is_stock(embedding) else None
        )
        acts_as = LowBitEmbedding if scale is None else stock_class(embedding)
        if not isinstance(embedding, LowBitEmbedding) or not _acts_as(embedding, acts_as):
            return []
        backend = backend_of(weight := embedding.parsed())
        if family.start or family.lookup_scale or not backend.runs_ops:
            return []
        table = Linear("embedding", weight.rows, weight.columns, weight)
        with suppress(ValueError):
            site = Site(weight.data.device, executor_on(weight.data.device, {backend.name}))
            return [
                Segment([Embed(table, scale, Slice(HIDDEN_BUFFER, 0, self._hidden_size))], site)
            ]
        return []

    def _head_segments(self) -> list[Segment]:
        family, head = self.plan.family, Watched(self.head, "head", None)
        is_plain = _acts_as(self._final, FusedRows) and _acts_as(self.head, LowBitLinear)
        if is_plain and not family.before_head:
            common = Common(family, self.decoder.config, None, Layout())
            with suppress(ValueError):
                return [
                    output_segment(
                        common, self._final, lambda b, m: b.project(family.ending(b, m), head)
                    )
                ]
        return []

    def has_moved(self) -> bool:
        """Sending a model to another process moves all its tensors to shared memory."""
        return self._first_weight.data_ptr() != self._address

    def embed(self, ids: list[int]) -> torch.Tensor:
        """[tokens, size], which the caller may write to."""
        given = torch.tensor([ids], device=_device_of(self._embedding))
        rows = self.plan.family.look_up(self.decoder, given)[0]
        return rows.to(self.plan.device, torch.float32, copy=True)

    def _side_rows(self, spans: Sequence[Span], ids: list[int]) -> torch.Tensor | None:
        if not self.plan.side_width:
            return None
        sequences = [(span.advance.state, span.end - span.start) for span in spans]
        inputs = Inputs(
            torch.tensor([ids], device=self.plan.device), None, {}, lambda rows: rows[0], sequences
        )
        return self.plan.side_rows(self.decoder, inputs)

    def _run_with_additions(
        self,
        spans: Sequence[Span],
        rotary: tuple[RotaryTables, int],
        hidden: torch.Tensor,
        additions: Sequence[torch.Tensor],
        **inputs: Any,
    ) -> torch.Tensor:
        whole = [span._replace(keep=span.end - span.start) for span in spans]
        for index, program in self.plan.layer_programs.items():
            hidden, side = hidden.to(program.device), inputs["side"]
            inputs["side"] = None if side is None else side.to(program.device)
            program.run(whole, *rotary, hidden=hidden, **inputs)
            if index < len(additions):
                hidden += additions[index].to(hidden.device)
        return _last_rows(hidden, [span.keep for span in whole], [span.keep for span in spans])

    def run(
        self,
        spans: Sequence[Span],
        rotary: tuple[RotaryTables, int],
        ids: list[int],
        logit_counts: Sequence[int],
        wants_hidden: bool = False,
        embeddings: torch.Tensor | None = None,
        additions: Sequence[torch.Tensor] = (),
        ahead: Ahead | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The logits of so many of each span's last tokens, and the kept tokens' hidden states.

        Those are what the head takes or, where there are several residual streams, all of these.
        `embeddings` [tokens, size] replace those of `ids`, and are overwritten. Each of `additions`
        is added to the output of one of the first layers.
        """
        family, kept, states = self.plan.family, [span.keep for span in spans], None
        from_ids = embeddings is None and self._looks_up_ids and not additions
        hidden = embeddings if embeddings is not None or from_ids else self.embed(ids)
        if hidden is not None and family.start:
            hidden = family.start(self.decoder, hidden)
        inputs: dict[str, Any] = {"side": self._side_rows(spans, ids), "ahead": ahead}
        if self._has_head and not wants_hidden and not additions:
            logits = self.programs[from_ids, True].run(spans, *rotary, ids, hidden, **inputs)
            assert logits is not None
        else:
            hidden = self.plan.empty_rows(len(ids), self._hidden_size) if hidden is None else hidden
            if additions:
                hidden = self._run_with_additions(spans, rotary, hidden, additions, **inputs)
            else:
                self.programs[from_ids, False].run(spans, *rotary, ids, hidden, **inputs)
            normed = self._final(hidden := hidden[: sum(kept)])
            states = normed if normed.shape == hidden.shape else hidden
            rows = _last_rows(normed, kept, logit_counts)
            logits = self.head(
                family.before_head(self.config, rows) if family.before_head else rows
            )
        return family.logits(self.config, logits) if family.logits else logits, states


def _last_rows(rows: torch.Tensor, sizes: Sequence[int], counts: Sequence[int]) -> torch.Tensor:
    parts = zip(rows.split(list(sizes)), counts, strict=True)
    return torch.cat([part[len(part) - count :] for part, count in parts])


def fused_text_model(model: Any) -> TextModel | None:
    """None if something would notice that the forwards around the layers are skipped."""
    head, outer = getattr(model, "lm_head", None), getattr(model, "base_model", model)
    outer = getattr(model, "model", outer)
    decoder = getattr(outer, "language_model", None) or getattr(outer, "text_model", outer)
    if head is None and hasattr(decoder, "lm_head"):  # Llama 4 wraps a whole language model
        head, outer, decoder = decoder.lm_head, decoder, getattr(decoder, "model", None)
    if not isinstance(decoder, FusedDecoder) or head is None:
        return None
    family, skipped = decoder._lowbit_fusion.family, list[Any]((model, outer, decoder))
    if decoder is not outer:
        kind = model.config.model_type
        # Around another family's decoder, a wrapper leaves out that family's work on the logits.
        is_own = decoder.config.model_type.startswith(kind)
        if kind not in _WRAPPERS or (not is_own and (family.logits or family.before_head)):
            return None
    author = next(cls for cls in type(model).__mro__ if "forward" in vars(cls))
    stock = author.__module__.startswith("transformers.") and all(map(is_stock, skipped[1:]))
    wrapped = any(
        {"forward", "prepare_inputs_for_generation"} & vars(each).keys() for each in skipped
    )
    ends = (decoder._modules.get(name) for name in ("rotary_emb", family.embedding))
    watched = has_hooks([*skipped, *(each for each in ends if each is not None), head])
    if not stock or wrapped or watched or decoder.settings_problem({}):
        return None
    plan = decoder.fusion_plan()
    with torch.no_grad():
        if plan.program is None or any(plan.reasons_now()) or plan.layers_have_hooks():
            return None
    decoder._lowbit_fusion.last_reasons.value = None
    return TextModel(decoder, head, model.config)
