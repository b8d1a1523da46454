"""The tokens of one forward call, laid out as the native layers take them: without padding."""

from collections.abc import Sequence
from typing import Any

import torch

from ..kernels.layers import LayerStack, Rotary, Span, chunk_bounds
from ..nn.cache import PagedLayer


def _allowed(mask: torch.Tensor) -> torch.Tensor:
    return mask if mask.dtype == torch.bool else mask == 0


def _is_causal(mask: torch.Tensor, real: torch.Tensor, reach: int) -> bool:
    """Whether mask [batch, 1, tokens, slots] lets each token see the real ones within `reach`."""
    tokens, slots = mask.shape[2:]
    past = slots - tokens
    for start, end in chunk_bounds(tokens):
        rows = mask[:, :, start:end]
        if rows.dtype != torch.bool and not ((rows == 0) | (rows < -1e4)).all():
            return False
        queries, keys = torch.arange(past + start, past + end)[:, None], torch.arange(slots)
        expected = (keys <= queries) & (keys > queries - reach) & real[:, None, None]
        is_padding = ~real[:, None, past + start : past + end, None]
        if not ((_allowed(rows) == expected) | is_padding).all():
            return False
    return True


def as_padding_mask(masks: dict[str, Any], window: int | None, past: int, tokens: int) -> Any:
    """The 2-D mask or None that a multimodal model's masks by layer type come to, if they do.

    Otherwise, as when an image's tokens see each other, it returns `masks`.
    """
    full, slots = masks.get("full_attention"), past + tokens
    if masks.keys() - {"full_attention", "sliding_attention"} or "full_attention" not in masks:
        return masks
    given = [mask for mask in masks.values() if mask is not None]
    if not all(
        torch.is_tensor(m) and m.dim() == 4 and m.shape[2:] == (tokens, slots) for m in given
    ):
        return masks
    real = torch.ones(1, slots, dtype=torch.bool) if full is None else _allowed(full[:, 0, -1])
    for kind, mask in masks.items():
        reach = window if kind == "sliding_attention" and window else slots
        if not (real.all() and reach >= slots if mask is None else _is_causal(mask, real, reach)):
            return masks
    return None if real.all() else real


def padding_problem(first: PagedLayer, mask: object, batch: int, tokens: int) -> str | None:
    """Why `mask` says more than which slots are padding, if it does."""
    if mask is None:
        return None
    if not isinstance(mask, torch.Tensor) or mask.shape != (batch, first.slots + tokens):
        return "the attention mask is not a 2-D padding mask over the cache and the input"
    if (first.store.real_slots(0, first.slots) & ~mask[:, : first.slots].bool()).any():
        return "the attention mask hides tokens that are already cached"
    return None


class PackedCall:
    def __init__(self, first: PagedLayer, mask: torch.Tensor | None, tokens: int) -> None:
        """`first` is the cache's first layer; `mask` has passed `padding_problem`."""
        store, past = first.store, first.slots
        store.announce(past, None if mask is None else mask[:, past:].bool())
        self.shape = len(store.rows), tokens
        self.end = past + tokens
        pasts, counts = store.counts(0, past), store.counts(past, self.end)
        self.spans = [Span(*span) for span in zip(store.rows, pasts, counts, strict=True)]
        padded = sum(counts) != len(counts) * tokens
        self._real = store.real_slots(past, self.end) if padded else None

    def positions(self) -> torch.Tensor:
        """[batch, tokens], counting real tokens only, so that padding changes no bit."""
        pasts = torch.tensor([[span.past] for span in self.spans])
        if self._real is None:
            return pasts + torch.arange(self.shape[1])
        return (pasts + self._real.cumsum(1) - 1).clamp(min=0)

    def pack(self, values: torch.Tensor) -> torch.Tensor:
        """[batch or 1, tokens, n] to [real tokens, n]. It may share memory with `values`."""
        if self._real is None and values.shape[:2] == self.shape and values.is_contiguous():
            return values.view(-1, values.shape[2])  # fewer operations for the usual case
        values = values.expand(*self.shape, -1)
        return (values.flatten(0, 1) if self._real is None else values[self._real]).contiguous()

    def unpack(self, values: torch.Tensor) -> torch.Tensor:
        """The reverse of `pack`, with zeros for padding."""
        if self._real is None:
            return values.view(*self.shape, -1)
        padded = values.new_zeros(*self.shape, values.shape[-1])
        padded[self._real] = values
        return padded

    def run(
        self,
        stack: LayerStack,
        cache_layers: Sequence[PagedLayer],
        hidden: torch.Tensor,
        rotary: Sequence[Rotary],
        finished: int | None = None,
    ) -> torch.Tensor:
        """Runs hidden [batch, tokens, size], which it may overwrite, through the stack."""
        packed = self.pack(hidden)
        stack.run(
            packed, self.spans, [(self.pack(cos), self.pack(sin)) for cos, sin in rotary], finished
        )
        # Only now do the tokens count as cached, so an interrupt leaves the cache as it was.
        for layer in cache_layers:
            layer.slots = self.end
        return self.unpack(packed)
