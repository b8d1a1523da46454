"""Greedy and sampled decoding, as an iterator."""

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import NamedTuple

import torch
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    LogitsProcessorList,
    MaxLengthCriteria,
    StoppingCriteriaList,
)

from ..private_names import pad_token
from .draft_length import DraftPrice
from .runner import Runner
from .sampling import choose, process
from .speculation import propose
from .stream import Stream, feed, prompt_pieces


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
        tokens = choose(scores, config.do_sample, self._generator, self._ids.device)
        if stopping.pads_finished_rows and not all(stopping.running):
            running = torch.tensor(stopping.running, device=tokens.device)
            tokens = torch.where(running, tokens, pad_token(config))
        self._ids = torch.cat((self._ids, tokens.view(-1, 1)), dim=-1)
        if self._kept_scores is not None:
            self._kept_scores += (scores,)
        stopping.update(self._ids, tokens, self._kept_scores)
        return Step(self._ids, tokens, logits, scores, not any(stopping.running))


def read_prompts(
    runner: Runner, streams: Sequence[Stream], on_progress: Callable[[], None] = lambda: None
) -> torch.Tensor:
    """Feeds what the streams have not read. Returns their last logits, [streams, vocabulary]."""
    logits: dict[Stream, torch.Tensor] = {}
    while unread := [stream for stream in streams if stream.unread]:
        outputs = feed(runner, prompt_pieces(unread, runner.chunk_tokens))
        logits |= {stream: output.logits for stream, output in outputs.items()}
        on_progress()
    return torch.cat([logits[each] for each in streams]) if len(streams) > 1 else logits[streams[0]]


def decode(
    runner: Runner, streams: Sequence[Stream], logits: torch.Tensor, chooser: Chooser
) -> Generator[Step, None, None]:
    """Continues the rows of the chooser's batch, whose prompts have given `logits`.

    Only a lone stream may draft. At the end the cache holds all ids but the newest. Run each
    `next` without gradients.
    """
    price, lone = DraftPrice(), streams[0]
    verified = (each for each in [logits])
    while True:
        with closing(verified):
            for logits in verified:
                step = chooser.step(logits)
                for stream, token in zip(streams, step.tokens.tolist(), strict=True):
                    stream.tokens.append(token)
                yield step
                if step.finished:
                    return
        lone.cross_rope_boundary()
        if len(streams) > 1 or lone.speculator is None or not lone.is_decoding:
            verified = (each for each in [read_prompts(runner, streams)])
            continue
        start = time.perf_counter()
        piece = lone.decode_piece(propose([lone], price.of(1))[lone])
        verified = lone.verify(piece, feed(runner, {lone: piece})[lone])
        price.record(1, piece.tentative, time.perf_counter() - start)
