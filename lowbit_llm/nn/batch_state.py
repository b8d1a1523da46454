"""The states of a batch's rows, seen as transformers sees a cache: in slots, padding included."""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..kernels import attention as kernels
from ..state.layout import Layout
from ..state.program_state import Advance, ProgramState


class BatchState:
    """Each row holds its real tokens only, so its results are the same alone and in any batch."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._rows: list[ProgramState] = []
        # bool [batch, slots]: which slots are tokens. Slots beyond it are; None means all are.
        self.real: torch.Tensor | None = None
        self._first_rows_padding = 0
        # By layer, the slots that its own forward has cached and that other layers still lack.
        self.ahead: Counter[int] = Counter()
        self._is_in_call = False
        # The last tokens of each call that `crop` can take back from recurrent layers.
        self.tentative_tokens = 0
        # Float copies that callers hold and may write to, by layer and field.
        self._lent: dict[tuple[int, int], torch.Tensor] = {}

    @property
    def rows(self) -> list[ProgramState]:
        """With all that has been written to the tensors of `lend`."""
        if self._lent:
            self._take_back()
        return self._rows

    @property
    def slots(self) -> int:
        return self._rows[0].length + self._first_rows_padding if self._rows else 0

    def require_batch(self, batch: int) -> None:
        if len(self.rows) != batch and not self.slots:
            self._rows, self.real = [ProgramState(self.layout) for _ in range(batch)], None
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
            return [end - start] * len(self._rows)
        return self.real_slots(start, end).sum(1).tolist()

    def announce(self, mask: torch.Tensor | None) -> None:
        """Records which of the next slots are tokens: bool [batch, new slots], or None for all."""
        self.ahead.clear()
        if mask is None and self.real is None:
            return
        real = self.real_slots(0, self.slots)
        real = real if mask is None else torch.cat((real, mask), dim=1)
        self.real = None if real.all() else real

    def count_slots(self, slots: int) -> None:
        """For when the rows have come to hold the real tokens of so many slots."""
        self._first_rows_padding = slots - self._rows[0].length

    @contextmanager
    def advancing(self, tokens: int, can_log: bool = False) -> Iterator[list[Advance]]:
        """Room for the announced slots. They count as cached only if the block ends well."""
        end, tentative = self.slots + tokens, self.tentative_tokens * can_log
        pairs = zip(self.rows, self.counts(self.slots, end), strict=True)
        advances = [Advance(row, count, min(count, tentative)) for row, count in pairs]
        self._is_in_call = True
        try:
            yield advances
            for advance in advances:
                advance.commit()
            self.count_slots(end)
        finally:
            self._is_in_call = False
            self.ahead.clear()

    def truncate(self, slots: int) -> None:
        if not self.rows:
            return
        lengths = self.counts(0, slots)
        if any(row.reachable(n) != n for row, n in zip(self.rows, lengths, strict=True)):
            raise RuntimeError(
                "This cache cannot go back that far, because its layers have overwritten their "
                "state. Keep a copy.deepcopy of it from that point, or feed the tokens again."
            )
        for row, length in zip(self.rows, lengths, strict=True):
            row.rewind(length)
        self.count_slots(slots)
        self.announce(None)

    def select(self, indices: torch.Tensor) -> None:
        """Keeps these rows, in this order. Repeated rows share their memory."""
        rows, slots = self.rows, self.slots
        chosen = torch.arange(len(rows))[torch.as_tensor(indices).cpu()].tolist()
        uses = Counter(chosen)
        self._rows = [rows[i] if uses[i] == 1 else copy.deepcopy(rows[i]) for i in chosen]
        self.real = None if self.real is None else self.real[chosen]
        if chosen:
            self.count_slots(slots)

    def _size(self, layer: int, field: int) -> int:
        return self.layout.pools[self.layout.kv[layer].spec].sizes[field]

    def read(self, layer: int, slots: int, field: int) -> torch.Tensor:
        """Keys (field 0) or values (field 1): float32 [batch, kv_heads, slots, head_size]."""
        place = self.layout.kv[layer]
        shape = len(self._rows), place.spec.kv_heads, slots, self._size(layer, field)
        states = torch.zeros(shape, device=place.device)
        for row, real, row_states in zip(
            self._rows, self.real_slots(0, slots), states, strict=True
        ):
            pages = row.pools[place.pool]
            row_states[:, real] = pages.read(place.index_in_pool, int(real.sum()), field)
        return states

    def _write(self, layer: int, past: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        place, end = self.layout.kv[layer], past + keys.shape[2]

        def real_tokens(states: torch.Tensor) -> torch.Tensor:
            by_slot = states.detach().transpose(1, 2).to(place.device, torch.float32)
            if self.real is None:
                return by_slot.flatten(0, 1).contiguous()
            return by_slot[self.real_slots(past, end)].contiguous()

        pages = [row.pools[place.pool] for row in self.rows]
        spans = self.counts(0, past), self.counts(past, end)
        kernels.append(pages, place.index_in_pool, *spans, real_tokens(keys), real_tokens(values))

    def append(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        """For a layer on its own forward. States are [batch, kv_heads, tokens, head_size]."""
        self.require_batch(len(keys))
        self._write(layer, self.slots + self.ahead[layer], keys, values)
        self.ahead[layer] += keys.shape[2]
        is_level = all(self.ahead[each] == self.ahead[layer] for each in self.layout.layers)
        if is_level and not self._is_in_call:
            with self.advancing(self.ahead[layer]):
                pass

    def lend(self, layer: int, field: int) -> torch.Tensor | None:
        """As `read`, but writes to the result reach the pages before those are used again."""
        if self._rows and layer in self.layout.kv and (layer, field) not in self._lent:
            self._lent[layer, field] = self.read(layer, self.slots + self.ahead[layer], field)
        return self._lent.get((layer, field))

    def replace(self, layer: int, field: int, states: torch.Tensor) -> None:
        spec, slots = self.layout.kv[layer].spec, self.slots + self.ahead[layer]
        if states is None or states.shape != (
            len(self._rows),
            spec.kv_heads,
            slots,
            self._size(layer, field),
        ):
            raise ValueError("Assigning to a paged cache cannot resize it. Use crop() or reset().")
        self._lent[layer, field] = states

    def _take_back(self) -> None:
        lent, self._lent = self._lent, {}
        for (layer, field), states in lent.items():
            slots = states.shape[2]
            if not states.equal(self.read(layer, slots, field)):
                other = self.read(layer, slots, 1 - field)
                self._write(layer, 0, *((other, states) if field else (states, other)))
