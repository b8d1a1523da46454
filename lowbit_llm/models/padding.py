"""Which attention masks suit the ops: those that mark only padding and images."""

from typing import Any

import torch

from ..kernels.chunks import chunk_bounds
from ..nn.batch_state import BatchState


def _allowed(mask: torch.Tensor) -> torch.Tensor:
    return mask if mask.dtype == torch.bool else mask == 0


def _tokens_ahead(
    mask: torch.Tensor, real: torch.Tensor, reach: int, sees_whole_span: bool
) -> torch.Tensor | None:
    """[batch, tokens]: how many of the next tokens each sees, by mask [batch, 1, tokens, slots].

    None unless each sees just those, and the real tokens within `reach` up to itself. With
    `sees_whole_span`, it also sees every token that sees it.
    """
    tokens, slots = mask.shape[2:]
    past, counts = slots - tokens, []
    for start, end in chunk_bounds(tokens):
        rows = mask[:, 0, start:end]
        if rows.dtype != torch.bool and not ((rows == 0) | (rows < -1e4)).all():
            return None
        queries, keys = torch.arange(past + start, past + end)[:, None], torch.arange(slots)
        allowed, is_real = _allowed(rows), real[:, past + start : past + end, None]
        later = (allowed & (keys > queries) & is_real).numpy()  # torch's sum would widen all of it
        counts.append(torch.from_numpy(later.sum(-1, keepdims=True)))
        expected = (keys <= queries + counts[-1]) & (keys > queries - reach)
        if sees_whole_span:
            earlier = keys[past : past + end]
            seen_until = earlier + torch.cat(counts, dim=1).mT
            expected[..., past : past + end] |= (earlier <= queries) & (queries <= seen_until)
        expected = expected & real[:, None]
        if not ((allowed == expected) | ~is_real).all():
            return None
    ahead = torch.cat(counts, dim=1)[..., 0]
    return ahead if (ahead.diff() >= -1).all() else None


def as_padding_mask(
    masks: dict[str, Any], window: int | None, past: int, tokens: int, sees_whole_span: bool = False
) -> tuple[Any, torch.Tensor | None]:
    """The 2-D mask or None that a multimodal model's masks by layer type come to, or else `masks`.

    With it come the tokens that each sees ahead, if any does: [batch, tokens, 2], as in Ahead.
    """
    kinds = {"full_attention": past + tokens, "sliding_attention": window or past + tokens}
    full, slots = masks.get("full_attention"), past + tokens
    given = [mask for mask in masks.values() if mask is not None]
    fits = all(
        torch.is_tensor(m) and m.dim() == 4 and m.shape[1:] == (1, tokens, slots) for m in given
    )
    if masks.keys() - kinds.keys() or "full_attention" not in masks or not fits:
        return masks, None
    real = torch.ones(1, slots, dtype=torch.bool) if full is None else _allowed(full[:, 0, -1])
    counts = []
    for kind, reach in kinds.items():
        if masks.get(kind) is not None:
            ahead = _tokens_ahead(masks[kind], real, reach, sees_whole_span)
        else:
            is_plain = kind not in masks or (real.all() and reach >= slots)
            ahead = torch.zeros(1, tokens, dtype=torch.long) if is_plain else None
        if ahead is None:
            return masks, None
        counts.append(ahead)
    both = torch.stack(torch.broadcast_tensors(*counts), dim=-1)
    return None if real.all() else real, both if both.any() else None


def padding_problem(batch: BatchState, mask: object, tokens: int) -> str | None:
    """Why `mask` says more than which slots are padding, if it does."""
    if mask is None:
        return None
    if not isinstance(mask, torch.Tensor) or mask.shape != (len(batch.rows), batch.slots + tokens):
        return "the attention mask is not a 2-D padding mask over the cache and the input"
    if (batch.real_slots(0, batch.slots) & ~mask[:, : batch.slots].bool()).any():
        return "the attention mask hides tokens that are already cached"
    return None
