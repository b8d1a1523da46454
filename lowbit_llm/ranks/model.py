"""What a model gains with `tp_plan`: a split decoder and head, and rank 0's choices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers import (
    EosTokenCriteria,
    GenerationMixin,
    LogitsProcessor,
    MaxLengthCriteria,
    StoppingCriteria,
    StopStringCriteria,
)

from ..generation.runtime import runtime_of
from ..kernels.structs import HIDDEN_BUFFER, OUTPUT_BUFFER
from ..models.decoder import FusedDecoder
from ..models.plan import DecoderPlan
from ..nn.extend import Transient, extend
from ..nn.layers import LowBitLinear
from ..nn.packed_module import finish_linear
from ..nn.same_bits import needs_torch
from ..ops import definitions as ops
from ..ops.lowering import Segment
from ..ops.operands import Linear, Slice
from ..ops.program import RotaryTables, Span
from ..private_names import overrides_generation
from ..state.layout import Layout
from ..state.program_state import Advance, ProgramState
from .program import Ranks, SplitProgram, SplitSegment
from .split import OwnStores

_STATELESS = Layout()


def _not_fused(reason: str) -> ValueError:
    return ValueError(
        f"tp_plan splits only models whose layers are all fused on the CPU, and {reason}. "
        "Run this model in one process."
    )


class SplitPlan(DecoderPlan):
    def __init__(self, whole: DecoderPlan, ranks: Ranks) -> None:
        vars(self).update(vars(whole))
        self._ranks, stores = ranks, OwnStores(whole.layout)
        # By name, for the ranks that are told what to run.
        self.split_segments: dict[str, SplitSegment] = {}
        self._split_layers: dict[Segment, SplitSegment] = {}
        for index, reason in enumerate(whole.reasons):
            try:
                if reason:
                    raise ValueError(reason)
                segment = whole.segments[index]
                self._split_layers[segment] = SplitSegment(segment, ranks.world, index, stores)
            except ValueError as error:
                raise _not_fused(f"layer {index} is not: {error}") from None
        # A layer's own forward cannot read a cache that has only some of its heads.
        self.layout, self.is_indivisible = stores.layout, True
        self.layer_programs = {i: self.program_of([each]) for i, each in self.segments.items()}
        self.program = self.program_of([*self.segments.values()])

    def program_of(self, segments: Sequence[Segment]) -> SplitProgram:
        world = self._ranks.world
        split = [self._split_layers.get(each) or SplitSegment(each, world) for each in segments]
        self.split_segments |= {each.name: each for each in split}
        return SplitProgram(split, self.layout, self.side_width, self._ranks)


class SplitDecoder(FusedDecoder):
    _lowbit_ranks: Ranks

    def fusion_plan(self) -> SplitPlan:
        if not isinstance(plan := super().fusion_plan(), SplitPlan):
            plan = self._lowbit_fusion.plan.value = SplitPlan(plan, self._lowbit_ranks)
        return plan


class SplitHead(LowBitLinear):
    """For the calls of the head that are no part of the decoder's program."""

    _lowbit_ranks: Ranks
    _lowbit_program: Transient  # with the weight that it was made for

    def split_program(self) -> SplitProgram:
        weight, kept = self.parsed(), self._lowbit_program
        if kept.value is None or kept.value[0] is not weight:
            hidden = Slice(HIDDEN_BUFFER, 0, weight.columns)
            linear = Linear("head", weight.rows, weight.columns, weight)
            whole = ops.Project(hidden, None, (linear,), Slice(OUTPUT_BUFFER, 0, weight.rows))
            segment = SplitSegment(Segment([whole]), self._lowbit_ranks.world, "head")
            kept.value = weight, SplitProgram([segment], _STATELESS, 0, self._lowbit_ranks)
        return kept.value[1]  # type: ignore[no-any-return]

    def multiply(self, inputs: torch.Tensor) -> torch.Tensor:
        fits = inputs.numel() and inputs.shape[-1:] == (self.in_features,)
        if needs_torch(inputs, self.parameters()) or not fits:
            return super().multiply(inputs)
        rows = inputs.detach().reshape(-1, self.in_features).contiguous()
        span = Span(Advance(ProgramState(_STATELESS), len(rows)), 0, len(rows), len(rows))
        output = self.split_program().run([span], RotaryTables([]), hidden=rows)
        assert output is not None
        return finish_linear(inputs, output.view(*inputs.shape[:-1], -1), self._parameters["bias"])


class _SameDraws(LogitsProcessor):
    """Gives every rank the state of rank 0's random generator, just before a token is drawn."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        state = self._ranks.agreed_bytes("a draw", torch.get_rng_state().numpy().tobytes())
        torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        return scores


class _SameVerdict(StoppingCriteria):
    """For a criterion that may look at more than the tokens, as `max_time` does."""

    def __init__(self, criterion: Any, ranks: Ranks) -> None:
        self._criterion, self._ranks = criterion, ranks

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        own = torch.as_tensor(self._criterion(input_ids, scores, **kwargs)).tolist()
        return torch.tensor(self._ranks.agreed("a stopping criterion", own))


class SplitGeneration(nn.Module):
    _lowbit_ranks: Ranks

    @overrides_generation
    def _get_logits_processor(self, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        processors = super()._get_logits_processor(generation_config, *args, **kwargs)  # type: ignore[misc]
        if generation_config.do_sample and not self._lowbit_ranks.send_step:
            processors.append(_SameDraws(self._lowbit_ranks))
        return processors

    @overrides_generation
    def _get_stopping_criteria(self, *args: Any, **kwargs: Any) -> Any:
        criteria = super()._get_stopping_criteria(*args, **kwargs)  # type: ignore[misc]
        by_tokens = EosTokenCriteria, MaxLengthCriteria, StopStringCriteria
        return type(criteria)(
            each if isinstance(each, by_tokens) else _SameVerdict(each, self._lowbit_ranks)
            for each in criteria
        )


def head_of(model: nn.Module) -> SplitHead | None:
    return next((each for each in model.modules() if isinstance(each, SplitHead)), None)


def decoder_of(model: nn.Module) -> Any:
    decoders = [each for each in model.modules() if isinstance(each, FusedDecoder)]
    if len(decoders) != 1:
        raise _not_fused(f"this {type(model).__name__} has no fused decoder")
    return decoders[0]


def split_model(model: Any, ranks: Ranks) -> None:
    """Raises ValueError if it cannot be split. No rank waits for another here."""
    decoder, head = decoder_of(model), model.get_output_embeddings()
    mixins = [
        (decoder, SplitDecoder),
        *[(model, SplitGeneration)] * isinstance(model, GenerationMixin),
    ]
    if isinstance(head, LowBitLinear):
        mixins.append((head, SplitHead))
        head._lowbit_program = Transient()  # type: ignore[assignment]
    for module, mixin in mixins:
        extend(module, mixin)
        module._lowbit_ranks = ranks
    runtime_of(model).ranks = ranks
    decoder.fusion_plan()
