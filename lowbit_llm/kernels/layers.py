"""Runs described decoder layers natively."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from . import structs
from .experts import check_experts
from .library import call, float_pointer
from .pages import Pages, PageShape

# Tokens per pass over the weights: enough to pay for unpacking them, few enough to stay in cache.
CHUNK_TOKENS = 256
# Each expert gets only a few of a chunk's tokens.
_MIXTURE_CHUNK_TOKENS = 512
# Longer chunks return to Python after every layer, so that Ctrl-C is seen.
_TOKENS_PER_WHOLE_STACK_CALL = 4

Rotary = tuple[torch.Tensor, torch.Tensor]  # cos and sin, [tokens, rotary size]


class Span(NamedTuple):
    """New tokens of one sequence."""

    pages: Pages
    past: int
    tokens: int


def check_layer(layer: structs.Layer, hidden_size: int) -> None:
    """Raises ValueError unless the layer's matrices fit each other."""
    attention = layer.attention
    qkv, gate_up = layer.qkv[: layer.qkv_count], layer.gate_up[: layer.gate_up_count]
    attended = attention.heads * attention.head_size
    fits = (
        all(matrix.columns == hidden_size for matrix in qkv + gate_up)
        and sum(matrix.rows for matrix in qkv)
        == attended + 2 * attention.kv_heads * attention.head_size
        and sum(matrix.rows for matrix in gate_up) == 2 * layer.down.columns
        and layer.attention_output.columns == attended
        and layer.attention_output.rows == hidden_size
        and (layer.experts.hidden_size if layer.router.weight else layer.down.rows) == hidden_size
    )
    if not fits:
        raise ValueError("its projections do not have the sizes that the config gives")
    if layer.router.weight:
        check_experts(layer.experts)


def layer_sizes(layer: structs.Layer) -> tuple[int, ...]:
    """Layers that agree in these can run in one call."""
    experts = layer.experts
    return (
        layer.attention.heads,
        layer.down.columns,
        experts.count,
        experts.per_token,
        experts.down.columns,
    )


def chunk_bounds(tokens: int, most: int = CHUNK_TOKENS) -> list[tuple[int, int]]:
    """Nearly equal chunks, since a short last one would read all weights for little."""
    count = -(-tokens // most)
    return [(tokens * i // count, tokens * (i + 1) // count) for i in range(count)]


class LayerStack:
    """Checked layers that share a page shape. The caller keeps their tensors alive."""

    def __init__(self, layers: Sequence[structs.Layer], hidden_size: int, shape: PageShape) -> None:
        for layer in layers:
            check_layer(layer, hidden_size)
        if len(set(map(layer_sizes, layers))) != 1:
            raise ValueError("its layers differ in size")
        self.layers = (structs.Layer * len(layers))(*layers)
        self.hidden_size, self._shape = hidden_size, shape
        self.chunk_tokens = _MIXTURE_CHUNK_TOKENS if layers[0].router.weight else CHUNK_TOKENS
        self._rotary_count = 1 + max(layer.rotary_table for layer in layers)

    def check_pages(self, pages: Pages) -> None:
        if pages.shape != self._shape:
            raise ValueError("the cache does not belong to these layers")

    def check_rotary(self, rotary: Sequence[Rotary], tokens: int) -> None:
        if len(rotary) < self._rotary_count:
            raise ValueError("the rotary tables do not belong to these layers")
        for cos, sin in rotary:
            size = min(cos.shape[-1] // 2 * 2, self._shape.head_size)
            float_pointer(cos, tokens, size)
            float_pointer(sin, tokens, size)

    def run(
        self,
        hidden: torch.Tensor,
        spans: Sequence[Span],
        rotary: Sequence[Rotary],
        finished: int | None = None,
    ) -> None:
        """Updates hidden [tokens of all spans, hidden size] in place and caches the tokens.

        With one span, `finished` says that only so many final rows of the result will be read.
        """
        tokens = sum(span.tokens for span in spans)
        float_pointer(hidden, tokens, self.hidden_size)
        self.check_rotary(rotary, tokens)
        for span in spans:
            self.check_pages(span.pages)
        for start, end in chunk_bounds(tokens, self.chunk_tokens):
            wanted = -1
            if finished is not None and len(spans) == 1:
                wanted = min(end - start, max(0, end - (tokens - finished)))
            self._run_chunk(hidden, spans, rotary, start, end, wanted)

    def _run_chunk(
        self,
        hidden: torch.Tensor,
        spans: Sequence[Span],
        rotary: Sequence[Rotary],
        start: int,
        end: int,
        finished: int,
    ) -> None:
        sequences, span_start = [], 0
        for pages, past, tokens in spans:
            first, last = max(start, span_start), min(end, span_start + tokens)
            if first < last:
                sequences.append(pages.for_writing(past + first - span_start, last - first))
            span_start += tokens

        def row_start(rows: torch.Tensor) -> int:
            return rows.data_ptr() + start * rows.shape[1] * 4

        tables = [
            structs.RotaryTable(row_start(cos), row_start(sin), cos.shape[1]) for cos, sin in rotary
        ]
        batch = structs.Batch(
            row_start(hidden),
            (structs.Sequence * len(sequences))(*sequences),
            len(sequences),
            (structs.RotaryTable * len(tables))(*tables),
        )
        count = len(self.layers)
        step = count if end - start <= _TOKENS_PER_WHOLE_STACK_CALL else 1
        for first in range(0, count, step):
            batch.finished_tokens = finished if first + step == count else -1
            call("lowbit_run_layers", self.layers[first], step, batch)
