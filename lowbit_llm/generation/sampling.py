"""Chooses the next token exactly as transformers does, with less work."""

import math

import torch
from transformers import (
    LogitsProcessor,
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ..kernels.pages import CPU


class NaNLogitsError(FloatingPointError, RuntimeError):
    def __init__(self, message: str = "") -> None:
        super().__init__(
            message
            or "The model's logits are NaN, so no token can be chosen. Its weights or adapter may "
            "be damaged, which `lowbit-llm verify` can show, or a logits processor may be at fault."
        )


class RefuseNaN(LogitsProcessor):
    """For transformers' own loops, which would take token 0 again and again."""

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if scores.isnan().any():
            raise NaNLogitsError
        return scores


# These read nothing but the scores, and so run wherever those are.
_ON_ANY_DEVICE = {
    *(RefuseNaN, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper)
}


def _top_p(scores: torch.Tensor, warper: TopPLogitsWarper) -> torch.Tensor:
    """TopPLogitsWarper's result. It sorts the whole vocabulary even after top-k has emptied it."""
    count = max(int((scores != -torch.inf).sum(-1).max()), warper.min_tokens_to_keep)
    if count * 8 > scores.shape[-1] or warper.filter_value != -torch.inf:
        return warper(None, scores)  # type: ignore[no-any-return]
    candidates = scores.topk(count, sorted=False).indices.sort().values
    values, order = scores.gather(-1, candidates).sort(stable=True)
    # Back at full width, because softmax rounds its sum by position.
    ascending = torch.full_like(scores, -torch.inf)
    ascending[:, -count:] = values
    dropped = ascending.softmax(-1)[:, -count:].cumsum(-1) <= 1 - warper.top_p
    dropped[:, -warper.min_tokens_to_keep :] = False
    if (dropped[:, :-1] & ~dropped[:, 1:] & (values.diff() == 0)).any():
        # The cut falls between equal scores, and torch's full sort decides which of them stay.
        return warper(None, scores)  # type: ignore[no-any-return]
    kept = values.masked_fill(dropped, -torch.inf)
    return ascending.fill_(-torch.inf).scatter_(-1, candidates.gather(-1, order), kept)


def process(
    processors: LogitsProcessorList, ids: torch.Tensor, scores: torch.Tensor
) -> torch.Tensor:
    for processor in processors:
        if type(processor) not in _ON_ANY_DEVICE:
            scores = scores.to(ids.device)
        if type(processor) is TopPLogitsWarper and scores.is_cpu:
            scores = _top_p(scores, processor)
        elif type(processor) is not RefuseNaN:  # `choose` does that in passing
            scores = processor(ids, scores)
    return scores


def _choose_on_device(
    scores: torch.Tensor, do_sample: bool, generator: torch.Generator | None, for_cpu: bool
) -> torch.Tensor:
    tokens = scores.argmax(-1)
    if do_sample and for_cpu:
        # The CPU's generator gives one number for each row. Only an integer sum is reproducible.
        draws = torch.randint(2**30, (len(scores), 1), generator=generator).to(scores.device)
        sums = (scores.softmax(-1) * 2**32).long().cumsum(-1)
        tokens = (sums <= sums[:, -1:] * draws // 2**30).sum(-1)
    # A row of -inf has no probabilities either.
    is_broken = ~scores.amax(-1).isfinite() if do_sample else scores.isnan().any(-1)
    on_cpu = tokens.masked_fill(is_broken, -1).cpu()
    if on_cpu.min() < 0:
        raise NaNLogitsError
    if do_sample and not for_cpu:
        return torch.multinomial(scores.softmax(-1), 1, generator=generator).squeeze(1)
    return on_cpu if for_cpu else tokens


def choose(
    scores: torch.Tensor,
    do_sample: bool,
    generator: torch.Generator | None,
    device: torch.device = CPU,
) -> torch.Tensor:
    """[batch] token ids on `device`. If the scores are there, it samples as transformers does."""
    if device != CPU:
        return _choose_on_device(scores.to(device), do_sample, generator, for_cpu=False)
    if not scores.is_cpu:
        return _choose_on_device(scores, do_sample, generator, for_cpu=True)
    # numpy's argmax is vectorized and torch's is not. Both take the first of equal values, and
    # numpy's takes NaN before any.
    values = scores.numpy()
    best = values.argmax(-1)
    if any(math.isnan(values[row, token]) for row, token in enumerate(best)):
        raise NaNLogitsError
    if do_sample:
        return torch.multinomial(scores.softmax(-1), 1, generator=generator).squeeze(1)
    return torch.from_numpy(best)
