"""What every layer of a transformers cache does when a BatchState holds its state."""

from abc import ABC

import torch

from .batch_state import BatchState


class BatchView(ABC):  # noqa: B024
    """It has the base of transformers' layers, so that one of those can take its class in place."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False
    dtype = torch.float32

    def __init__(self, batch: BatchState, index: int) -> None:
        self.batch, self.index = batch, index

    @property
    def device(self) -> torch.device:
        layout = self.batch.layout
        place = layout.kv.get(self.index) or layout.recurrent.get(self.index, [None])[0]
        return place.device if place else torch.device("cpu")

    @property
    def is_initialized(self) -> bool:
        return self.get_seq_length() > 0

    def get_seq_length(self) -> int:
        return self.batch.slots + self.batch.ahead[self.index]

    def get_max_length(self) -> int:
        return -1

    # A Cache calls each of the following on every layer; the first acts for all.

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop(-n) removes n tokens; {tokens_to_remove} is not negative.")
        if self.index == 0:
            self.batch.truncate(max(0, self.batch.slots + int(tokens_to_remove)))

    def reset(self) -> None:
        self.crop(-self.batch.slots)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.index == 0 and self.batch.slots:
            self.batch.select(indices)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.batch.rows)).repeat_interleave(repeats))
