"""The keys and values of a batch, without their padding."""

from collections import Counter

import torch

from ..kernels.pages import Pages, PageShape


class KVStore:
    """transformers counts slots, padding included; pages hold each row's real tokens only.

    So a row's pages are the same alone and in any padded batch, and so are its results.
    """

    def __init__(self, shape: PageShape) -> None:
        self.shape = shape
        self.rows: list[Pages] = []
        # bool [batch, slots]: which slots are tokens. Slots beyond it are; None means all are.
        self.real: torch.Tensor | None = None

    def require_batch(self, batch: int) -> None:
        if not any(row.pages for row in self.rows) and len(self.rows) != batch:
            self.rows = [Pages(self.shape) for _ in range(batch)]
        if len(self.rows) != batch:
            raise ValueError(
                f"The cache holds {len(self.rows)} sequences and the input {batch}. Pass a new "
                "cache, or resize it with batch_repeat_interleave or batch_select_indices."
            )

    def real_slots(self, start: int, end: int) -> torch.Tensor:
        """bool [batch, end - start]."""
        mask = torch.ones(len(self.rows), end - start, dtype=torch.bool)
        if self.real is not None:
            known = self.real[:, start:end]
            mask[:, : known.shape[1]] = known
        return mask

    def counts(self, start: int, end: int) -> list[int]:
        """Each row's real tokens among these slots."""
        if self.real is None:
            return [end - start] * len(self.rows)
        return self.real_slots(start, end).sum(1).tolist()

    def announce(self, past: int, mask: torch.Tensor | None) -> None:
        """Records which slots after `past` are tokens: bool [batch, new slots], or None for all."""
        if mask is None and self.real is None:
            return
        real = self.real_slots(0, past)
        real = real if mask is None else torch.cat((real, mask), dim=1)
        self.real = None if real.all() else real

    def truncate(self, slots: int) -> None:
        self.announce(slots, None)
        for row, count in zip(self.rows, self.counts(0, slots), strict=True):
            row.truncate(count)

    def select(self, indices: torch.Tensor) -> None:
        """Keeps these rows, in this order. Repeated rows share their pages."""
        chosen = torch.arange(len(self.rows))[indices].tolist()
        uses = Counter(chosen)
        self.rows = [self.rows[i] if uses[i] == 1 else self.rows[i].fork() for i in chosen]
        if self.real is not None:
            self.real = self.real[chosen]

    def read(self, layer: int, slots: int, field: int) -> torch.Tensor:
        """Keys (field 0) or values (field 1): float32 [batch, kv_heads, slots, head_size]."""
        states = torch.zeros(len(self.rows), self.shape.kv_heads, slots, self.shape.head_size)
        for row, real, row_states in zip(self.rows, self.real_slots(0, slots), states, strict=True):
            row_states[:, real] = row.read(layer, int(real.sum()), field)
        return states
