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
from .steppers import Stepper


class Step(NamedTuple):
    ids: torch.Tensor  # [batch, length], the new token included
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


def decode(
    stepper: Stepper,
    ids: torch.Tensor,
    logits: torch.Tensor,
    processors: LogitsProcessorList,
    criteria: StoppingCriteriaList,
    config: GenerationConfig,
) -> Iterator[Step]:
    """Continues `ids`, which the stepper has been fed, with `logits` as its answer.

    At each step the cache holds all ids but the newest. Run each `next` without gradients.
    """
    stopping = _Stopping(criteria, len(ids))
    kept_scores: tuple[torch.Tensor, ...] | None = None
    if config.return_dict_in_generate and config.output_scores:
        kept_scores = ()
    while True:
        scores = process(processors, ids, logits)
        tokens = choose(scores, config.do_sample)
        if stopping.pads_finished_rows and not all(stopping.running):
            tokens = torch.where(torch.tensor(stopping.running), tokens, config._pad_token_tensor)
        ids = torch.cat((ids, tokens[:, None]), dim=-1)
        if kept_scores is not None:
            kept_scores += (scores,)
        stopping.update(ids, tokens, kept_scores)
        finished = not any(stopping.running)
        yield Step(ids, logits, scores, finished)
        if finished:
            return
        logits = stepper.feed(tokens[:, None])
