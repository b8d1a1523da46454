"""What did rounding cost? A low-bit model's predictions against the original's."""

from typing import Any

import torch
import torch.nn.functional as F

from ..generation.timing import time_generate
from .results import Cost, Estimate
from .trace import Trace, find_stages, trace

# Neighbouring tokens' errors are alike, so error bars come from runs of this many.
_RUN_TOKENS = 32
_SLAB_TOKENS = 128


def estimate(values: torch.Tensor) -> Estimate:
    runs = values.double().tensor_split(max(2, len(values) // _RUN_TOKENS))
    means = torch.stack([run.mean() for run in runs])
    return Estimate(float(values.double().mean()), float(means.std() / len(means) ** 0.5))


def perplexity(logits: list[torch.Tensor], windows: list[torch.Tensor]) -> Estimate:
    pairs = zip(logits, windows, strict=True)
    loss = estimate(
        torch.cat([F.cross_entropy(x[:-1], ids[1:], reduction="none") for x, ids in pairs])
    )
    value = float(torch.tensor(loss.value, dtype=torch.float64).exp())
    return Estimate(value, value * loss.error)


def divergences(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    """KL of each position, in nats, from logits [tokens, vocabulary]."""
    parts = []
    for original, ours in zip(
        expected.split(_SLAB_TOKENS), actual.split(_SLAB_TOKENS), strict=True
    ):
        original = original.log_softmax(-1)
        parts.append((original.exp() * (original - ours.log_softmax(-1))).sum(-1))
    return torch.cat(parts)


@torch.no_grad()
def logits_of(model: Any, windows: list[torch.Tensor]) -> list[torch.Tensor]:
    return [model(window[None], use_cache=False).logits[0].float() for window in windows]


class Original:
    """The original model's answers on some windows of tokens."""

    def __init__(self, model: Any, windows: list[torch.Tensor]) -> None:
        self.windows = windows
        self._first: Trace = trace(model, windows[0][None])
        self.logits = [self._first.logits[0].float(), *logits_of(model, windows[1:])]
        self.perplexity = perplexity(self.logits, windows)
        self.nbytes: int = model.stored_bytes

    def _layer_errors(self, model: Any) -> dict[str, float]:
        run = trace(model, self.windows[0][None], forced=self._first)
        names = [*find_stages(model), "the output head"]
        ours, exact = ([*each.outputs, each.logits] for each in (run, self._first))
        return {
            name: float(((a - b).norm(dim=-1) / b.norm(dim=-1)).nanmean())
            for name, a, b in zip(names, ours, exact, strict=True)
        }

    def cost_of(self, name: str, model: Any) -> tuple[Cost, list[torch.Tensor]]:
        """And the model's logits."""
        logits = logits_of(model, self.windows)
        if logits[0].shape != self.logits[0].shape or len(find_stages(model)) != len(
            self._first.outputs
        ):
            raise ValueError(
                "The original has another vocabulary or depth than this model. Name the "
                "checkpoint that it was converted from."
            )
        pairs = list(zip(self.logits, logits, strict=True))
        kl = torch.cat([divergences(*pair) for pair in pairs])
        agrees = torch.cat([expected.argmax(-1) == actual.argmax(-1) for expected, actual in pairs])
        speed = time_generate(model, min(128, max(map(len, self.windows)) // 2), 16)
        cost = Cost(
            name=name,
            nbytes=sum(parameter.nbytes for parameter in model.parameters()),
            kl=estimate(kl),
            kl_99th_percentile=float(kl.quantile(0.99)),
            top1_agreement=estimate(agrees),
            perplexity=perplexity(logits, self.windows),
            prefill_tokens_per_second=speed["prefill"],
            decode_tokens_per_second=speed["decode"],
            layer_errors=self._layer_errors(model),
        )
        return cost, logits
