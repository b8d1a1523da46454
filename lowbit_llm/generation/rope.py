"""Rotary tables for the decoding loop."""

from typing import Any

import torch

from ..models.decoder import FusedDecoder
from ..ops.program import RotaryTables

_POSITIONS_AHEAD = 64
# A tensor is [3, tokens], for M-RoPE.
Positions = range | torch.Tensor


def rope_boundary(config: Any) -> tuple[float, bool]:
    """The length past which RoPE depends on a call's last position, and if it keeps changing."""
    config = config.get_text_config(decoder=True)
    parameters = getattr(config, "rope_parameters", None) or {}
    for kind in [parameters, *(value for value in parameters.values() if isinstance(value, dict))]:
        if "dynamic" in kind.get("rope_type", ""):
            return config.max_position_embeddings, True
        if kind.get("rope_type") == "longrope" and kind["short_factor"] != kind["long_factor"]:
            return kind["original_max_position_embeddings"], False
    return float("inf"), False


class RotarySource:
    """A lone sequence gets its tables many positions ahead, which saves Python in every step."""

    def __init__(self, decoder: FusedDecoder) -> None:
        self._decoder = decoder
        self._is_static = rope_boundary(decoder.config)[0] == float("inf")
        self._ahead: tuple[range, RotaryTables] | None = None

    def _tables(self, runs: list[Positions]) -> RotaryTables:
        if all(isinstance(run, range) for run in runs):
            positions = torch.tensor([[each for run in runs for each in run]])
        else:
            positions = torch.cat([torch.as_tensor(run).expand(3, -1) for run in runs], 1)[:, None]
        tables = self._decoder.rotary_tables(positions)
        return RotaryTables([(cos[0], sin[0]) for cos, sin in tables])

    def tables_for(self, runs: list[Positions], text_length: int) -> tuple[RotaryTables, int]:
        """Tables with the runs' positions one after the other, and the row at which they start."""
        run = runs[0]
        if len(runs) > 1 or not self._is_static or not isinstance(run, range):
            # A chunk must be turned as it would be in one call for the whole text.
            return self._tables([*runs, range(text_length - 1, text_length)]), 0
        if self._ahead is None or run[0] not in self._ahead[0] or run[-1] not in self._ahead[0]:
            positions = range(run.start, run.stop + _POSITIONS_AHEAD)
            self._ahead = positions, self._tables([positions])
        return self._ahead[1], run.start - self._ahead[0].start
