"""Greedy and sampled decoding, as an iterator."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    LogitsProcessorList,
    MaxLengthCriteria,
    StoppingCriteriaList,
)

from .sampling import choose, process
from .speculation import SpeculativeStepper
from .steppers import Stepper


class Step(NamedTuple):
    ids: torch.Tensor  # [batch, length], the new token included
    tokens: torch.Tensor  # [batch], the new ones
    logits: torch.Tensor
    scores: torch.Tensor  # after the logits processors
    finished: bool


class _Stopping:
    """transformers' criteria. The two that every call has cost less on Python numbers."""

    def __init__(self, criteria: StoppingCriteriaList, batch: int) -> None:
        self.running = [True] * batch
        self.pads_finished_rows = any(hasattr(each, "eos_token_id") for each in criteria)
        self._eos: set[int] = set()
        self._others = StoppingCriteriaList()
        self._lengths: list[MaxLengthCriteria] = []
        for each in criteria:
            if type(each) is EosTokenCriteria:
                self._eos.update(each.eos_token_id.reshape(-1).tolist())
            elif type(each) is MaxLengthCriteria:
                self._lengths.append(each)
            else:
                self._others.append(each)

    def update(self, ids: torch.Tensor, tokens: torch.Tensor, scores: object) -> None:
        stops = [token in self._eos for token in tokens.tolist()]
        criteria = self._others + [
            each
            for each in self._lengths
            if ids.shape[1] >= min(each.max_length, each.max_position_embeddings or each.max_length)
        ]
        if criteria:
            verdicts = StoppingCriteriaList(criteria)(ids, scores).tolist()
            stops = [stop or verdict for stop, verdict in zip(stops, verdicts, strict=True)]
        self.running = [runs and not stop for runs, stop in zip(self.running, stops, strict=True)]


class Chooser:
    """Turns logits into the next tokens of `ids`, one step at a time."""

    def __init__(
        self,
        ids: torch.Tensor,
        processors: LogitsProcessorList,
        criteria: StoppingCriteriaList,
        config: GenerationConfig,
        generator: torch.Generator | None = None,
    ) -> None:
        self._ids, self._processors, self._config = ids, processors, config
        self._generator = generator
        self._stopping = _Stopping(criteria, len(ids))
        keeps_scores = config.return_dict_in_generate and config.output_scores
        self._kept_scores: tuple[torch.Tensor, ...] | None = () if keeps_scores else None

    def step(self, logits: torch.Tensor) -> Step:
        stopping, config = self._stopping, self._config
        scores = process(self._processors, self._ids, logits)
        tokens = choose(scores, config.do_sample, self._generator)
        if stopping.pads_finished_rows and not all(stopping.running):
            tokens = torch.where(torch.tensor(stopping.running), tokens, config._pad_token_tensor)
        self._ids = torch.cat((self._ids, tokens.view(-1, 1)), dim=-1)
        if self._kept_scores is not None:
            self._kept_scores += (scores,)
        stopping.update(self._ids, tokens, self._kept_scores)
        return Step(self._ids, tokens, logits, scores, not any(stopping.running))


def decode(stepper: Stepper, logits: torch.Tensor, chooser: Chooser) -> Iterator[Step]:
    """Continues the text that the stepper has been fed, with `logits` as its answer.

    At the end the cache holds all ids but the newest. Run each `next` without gradients.
    """
    try:
        while True:
            yield (step := chooser.step(logits))
            if step.finished:
                return
            logits = stepper.feed(step.tokens.view(-1, 1))
    finally:
        if isinstance(stepper, SpeculativeStepper):
            stepper.settle()
