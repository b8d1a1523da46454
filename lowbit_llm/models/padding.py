"""Which attention masks say no more than where the padding is, and so suit the ops."""

from typing import Any

import torch

from ..kernels.chunks import chunk_bounds
from ..nn.batch_state import BatchState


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


def padding_problem(batch: BatchState, mask: object, tokens: int) -> str | None:
    """Why `mask` says more than which slots are padding, if it does."""
    if mask is None:
        return None
    if not isinstance(mask, torch.Tensor) or mask.shape != (len(batch.rows), batch.slots + tokens):
        return "the attention mask is not a 2-D padding mask over the cache and the input"
    if (batch.real_slots(0, batch.slots) & ~mask[:, : batch.slots].bool()).any():
        return "the attention mask hides tokens that are already cached"
    return None
