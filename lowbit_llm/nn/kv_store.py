"""The keys and values of a batch, without their padding."""

from collections import Counter

import torch

from ..kernels import attention as kernels
from ..kernels.pages import Pages, PageShape


class KVStore:
    """transformers counts slots, padding included; pages hold each row's real tokens only.

    So a row's pages are the same alone and in any padded batch, and so are its results.
    """

    def __init__(self, shape: PageShape) -> None:
        self.shape = shape
        self._rows: list[Pages] = []
        # bool [batch, slots]: which slots are tokens. Slots beyond it are; None means all are.
        self.real: torch.Tensor | None = None
        # Float copies that callers hold and may write to, by layer and field.
        self._lent: dict[tuple[int, int], torch.Tensor] = {}

    @property
    def rows(self) -> list[Pages]:
        """Each row's pages, with all that has been written to the tensors of `lend`."""
        if self._lent:
            self._take_back()
        return self._rows

    @rows.setter
    def rows(self, rows: list[Pages]) -> None:
        self._rows, self._lent = rows, {}

    def lend(self, layer: int, slots: int, field: int) -> torch.Tensor | None:
        """As `read`, but writes to the result reach the pages before those are used again."""
        if self._rows and (layer, field) not in self._lent:
            self._lent[layer, field] = self.read(layer, slots, field)
        return self._lent.get((layer, field))

    def replace(self, layer: int, slots: int, field: int, states: torch.Tensor) -> None:
        shape = len(self._rows), self.shape.kv_heads, slots, self.shape.head_size
        if states is None or states.shape != shape:
            raise ValueError("Assigning to a paged cache cannot resize it. Use crop() or reset().")
        self._lent[layer, field] = states

    def _take_back(self) -> None:
        lent, self._lent = self._lent, {}
        for (layer, field), states in lent.items():
            slots = states.shape[2]
            if not states.equal(self.read(layer, slots, field)):
                other = self.read(layer, slots, 1 - field)
                self.write(layer, 0, *((other, states) if field else (states, other)))

    def write(self, layer: int, past: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Stores keys and values [batch, kv_heads, tokens, head_size] after `past` slots."""
        end = past + keys.shape[2]

        def real_tokens(states: torch.Tensor) -> torch.Tensor:
            by_slot = states.detach().transpose(1, 2).float()
            if self.real is None:
                return by_slot.flatten(0, 1).contiguous()
            return by_slot[self.real_slots(past, end)].contiguous()

        pasts, counts = self.counts(0, past), self.counts(past, end)
        kernels.append(self.rows, layer, pasts, counts, real_tokens(keys), real_tokens(values))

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
        mask = torch.ones(len(self._rows), end - start, dtype=torch.bool)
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
        self._take_back()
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
        states = torch.zeros(len(self._rows), self.shape.kv_heads, slots, self.shape.head_size)
        for row, real, row_states in zip(
            self._rows, self.real_slots(0, slots), states, strict=True
        ):
            row_states[:, real] = row.read(layer, int(real.sum()), field)
        return states
