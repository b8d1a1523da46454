"""A small copy of the model's head, with which an MTP layer guesses.

With a vocabulary of 250,000, the head is several times the size of that layer. The copy has 4 bits
and only the likely tokens. One that it lacks costs a rejected draft, and is then taken in.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace

import torch

from ..formats import FORMATS, PackedWeight
from ..kernels import matrix as kernels
from ..kernels.structs import PANEL_ROWS
from ..nn.packed_module import PackedModule
from .drafters import greedy_tokens
from .runtime import LanguageModel

KEPT_PANELS = 2048
_PANELS_AT_ONCE = 64
_FORMAT = FORMATS["int4"]


class DraftHead:
    """It holds runs of 16 token ids, as panels do. Those that texts have used last stay.

    It starts with the lowest ids, which in a tokenizer are the commonest tokens.
    """

    def __init__(self, full: PackedWeight) -> None:
        self._full, self._lock = full, threading.Lock()
        scales = (
            full.input_scale[: full.columns] if full.format.rotated else torch.ones(full.columns)
        )
        self._weight = PackedWeight.allocate(_FORMAT, KEPT_PANELS * PANEL_ROWS, scales)
        self._token_of_row = torch.empty(self._weight.rows, dtype=torch.long)
        # By the full head's panel, the least recently used first.
        self._slots = OrderedDict((panel, panel) for panel in reversed(range(KEPT_PANELS)))
        for first in range(0, KEPT_PANELS, _PANELS_AT_ONCE):
            self._copy(first, first, min(_PANELS_AT_ONCE, KEPT_PANELS - first))

    def _copy(self, panel: int, slot: int, panels: int = 1) -> None:
        tokens = torch.arange(panel * PANEL_ROWS, (panel + panels) * PANEL_ROWS)
        tokens, row = tokens.clamp_(max=self._full.rows - 1), slot * PANEL_ROWS
        floats = kernels.decode_rows(self._full.struct, tokens)
        kernels.quantize_rows(self._weight.struct, _FORMAT.targets[3::8], floats, row)
        self._token_of_row[row : row + len(tokens)] = tokens

    def take_in(self, tokens: Iterable[int]) -> None:
        panels = dict.fromkeys(token // PANEL_ROWS for token in tokens if token < self._full.rows)
        with self._lock:
            for panel in panels:
                if panel not in self._slots:
                    self._slots[panel] = self._slots.popitem(last=False)[1]
                    self._copy(panel, self._slots[panel])
                self._slots.move_to_end(panel)

    def guess(self, hidden: torch.Tensor) -> list[int]:
        with self._lock:
            rows = greedy_tokens(kernels.linear(self._weight.struct, hidden))
            return self._token_of_row[rows].tolist()


def draft_head_of(model: LanguageModel) -> DraftHead | None:
    """None where the model's own head is nearly as quick, or does more than multiply."""
    head = model.get_output_embeddings()
    if not isinstance(head, PackedModule) or head.bias is not None:
        return None
    full = head.parsed()
    if not full.data.is_cpu or full.rows < 2 * KEPT_PANELS * PANEL_ROWS:
        return None
    if (made := full.derived.get(DraftHead)) is None:
        made = full.derived[DraftHead] = DraftHead(replace(full, derived={}))  # or a cycle
    return made  # type: ignore[no-any-return]
