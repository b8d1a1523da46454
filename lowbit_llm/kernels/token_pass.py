"""One token of one sequence, from its id to the next token's logits.

Streaming the weights pushes Python out of the CPU's caches, so that each torch operation between
two tokens costs about 10 microseconds. This pass reuses its buffers and structs to need only one.
"""

import ctypes
from collections.abc import Sequence

import torch

from . import structs
from .layers import LayerStack, Rotary
from .library import call, empty_floats
from .matrix import check_row
from .pages import Pages


class TokenPass:
    """For one thread at a time."""

    def __init__(
        self,
        embedding: structs.Matrix,
        stack: LayerStack,
        norm: structs.Norm,
        head: structs.Matrix,
        kept_alive: object,
    ) -> None:
        """`kept_alive` owns what the structs point to. The norm has a weight for each column."""
        if not embedding.columns == stack.hidden_size == head.columns:
            raise ValueError("The embedding, the layers and the head differ in hidden size.")
        self._embedding, self._stack, self._norm, self._head = embedding, stack, norm, head
        self._kept_alive = kept_alive
        self._token = (ctypes.c_int64 * 1)()
        self._hidden, self._normalized = ((ctypes.c_float * head.columns)() for _ in range(2))
        self._batch = structs.Batch(ctypes.addressof(self._hidden), (structs.Sequence * 1)(), 1)
        self._batch.finished_tokens = 1
        self._rotary: Sequence[Rotary] | None = None

    def _take_rotary(self, rotary: Sequence[Rotary]) -> None:
        self._rotary = None  # until all is in place
        self._tables = [(cos[0].contiguous(), sin[0].contiguous()) for cos, sin in rotary]
        self._positions = len(self._tables[0][0])
        self._stack.check_rotary(self._tables, self._positions)
        self._starts = [(cos.data_ptr(), sin.data_ptr(), cos.shape[1]) for cos, sin in self._tables]
        self._batch.rotary = (structs.RotaryTable * len(rotary))()
        self._rotary = rotary

    def run(
        self, token: int, pages: Pages, past: int, rotary: Sequence[Rotary], position: int
    ) -> torch.Tensor:
        """Logits [1, vocabulary]. `position` is the token's place in tables [1, positions, n]."""
        if rotary is not self._rotary:
            self._take_rotary(rotary)
        if not 0 <= position < self._positions:
            raise ValueError(f"the rotary tables have no position {position}")
        check_row(self._embedding, token)
        self._stack.check_pages(pages)
        self._token[0] = token
        self._batch.sequences[0] = pages.for_writing(past, 1)
        for index, (cos, sin, size) in enumerate(self._starts):
            self._batch.rotary[index] = cos + 4 * size * position, sin + 4 * size * position, size
        logits, layers = empty_floats(1, self._head.rows), self._stack.layers
        output = logits.data_ptr()
        call("lowbit_decode_rows", self._embedding, self._token, 1, self._hidden)
        call("lowbit_run_layers", layers, len(layers), self._batch)
        call("lowbit_rms_norm", self._norm, len(self._hidden), self._hidden, 1, self._normalized)
        call("lowbit_linear", self._head, self._normalized, 1, output)
        return logits
