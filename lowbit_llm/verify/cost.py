"""What did rounding cost? A low-bit model's predictions against the original's."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from ..generation.timing import time_generate
from ..quantize.divergence import divergences
from .results import Cost, Estimate
from .trace import Trace, find_stages, trace

# Neighbouring tokens' errors are alike, so error bars come from runs of this many.
_RUN_TOKENS = 32
# Logits take up to 1 MB a token, so the original's are computed again beyond this many windows.
_KEPT_WINDOWS = 4


def estimate(values: torch.Tensor) -> Estimate:
    runs = values.double().tensor_split(max(2, len(values) // _RUN_TOKENS))
    means = torch.stack([run.mean() for run in runs])
    return Estimate(float(values.double().mean()), float(means.std() / len(means) ** 0.5))


def _losses(logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits[:-1], ids[1:], reduction="none")


def _perplexity(losses: torch.Tensor) -> Estimate:
    loss = estimate(losses)
    value = float(torch.tensor(loss.value, dtype=torch.float64).exp())
    return Estimate(value, value * loss.error)


@torch.no_grad()
def _logits_of(model: Any, window: torch.Tensor) -> torch.Tensor:
    return model(window[None], use_cache=False).logits[0].float()  # type: ignore[no-any-return]


class Original:
    """The original model's answers on some windows of tokens."""

    def __init__(self, model: Any, windows: list[torch.Tensor], keeps_logits: bool) -> None:
        """With `keeps_logits`, `logits` and the results of `cost_of` have those of every window."""
        self.windows, self._model, self._keeps_logits = windows, model, keeps_logits
        self._first: Trace = trace(model, windows[0][None])
        kept = windows[1 : None if keeps_logits else _KEPT_WINDOWS]
        self.logits = [self._first.logits[0].float(), *(_logits_of(model, ids) for ids in kept)]
        self.nbytes: int = model.stored_bytes
        # Known after the first `cost_of`, which saves a pass over the text.
        self.perplexity: Estimate | None = None

    def _all_logits(self) -> Iterator[torch.Tensor]:
        yield from self.logits
        yield from (_logits_of(self._model, ids) for ids in self.windows[len(self.logits) :])

    def _layer_errors(self, model: Any) -> dict[str, float]:
        run = trace(model, self.windows[0][None], forced=self._first)
        names = [*find_stages(model), "the output head"]
        ours, exact = ([*each.outputs, each.logits] for each in (run, self._first))
        return {
            name: float(((a - b).norm(dim=-1) / b.norm(dim=-1)).nanmean())
            for name, a, b in zip(names, ours, exact, strict=True)
        }

    def cost_of(self, name: str, model: Any) -> tuple[Cost, list[torch.Tensor]]:
        """And the model's logits, if they are kept."""
        rows, logits = [], []
        for ids, expected in zip(self.windows, self._all_logits(), strict=True):
            actual = _logits_of(model, ids)
            if actual.shape != expected.shape or len(find_stages(model)) != len(
                self._first.outputs
            ):
                raise ValueError(
                    "The original has another vocabulary or depth than this model. Name the "
                    "checkpoint that it was converted from."
                )
            same_top = expected.argmax(-1) == actual.argmax(-1)
            losses = _losses(expected, ids), _losses(actual, ids)
            rows.append((divergences(expected, actual), same_top, *losses))
            logits += [actual] if self._keeps_logits else []
        kl, agrees, its_losses, our_losses = map(torch.cat, zip(*rows, strict=True))
        self.perplexity = _perplexity(its_losses)
        speed = time_generate(model, min(128, max(map(len, self.windows)) // 2), 16)
        cost = Cost(
            name=name,
            nbytes=sum(parameter.nbytes for parameter in model.parameters()),
            kl=estimate(kl),
            kl_99th_percentile=float(kl.quantile(0.99)),
            top1_agreement=estimate(agrees),
            perplexity=_perplexity(our_losses),
            prefill_tokens_per_second=speed["prefill"],
            decode_tokens_per_second=speed["decode"],
            layer_errors=self._layer_errors(model),
        )
        return cost, logits
