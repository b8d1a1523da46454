"""Qwen4's hashed n-gram embeddings. Their rows are looked up before the ops run."""

from typing import Any

import numpy as np
import torch

from ...kernels.structs import Activation
from ...ops import definitions as ops
from ...state.layout import ConvHistory
from ..builder import Builder, Pending
from ..family import Inputs
from .recurrent import convolve

# A sequence's last ids, plus one, are kept as a convolution's history, so that they are rewound and
# saved with the rest of its state. Repeating each keeps the later stores aligned to cache lines.
# Nothing reads that convolution's output.
_ID_COLUMNS = 16


def ngram_embeddings(b: Builder, module: Any) -> Pending:
    """What the n-grams add to each stream: a value, gated by how well its key fits the stream."""
    size, span = module.hidden_size, module.ple_embedding.ngram_size
    history = b.layout.add_recurrent(b.index, ConvHistory(_ID_COLUMNS, span))
    taps = torch.ones(_ID_COLUMNS, 1, span, dtype=torch.float32, device="cpu")
    b.ops.append(ops.Conv((b.side("ids", _ID_COLUMNS),), taps, history, b.new_rows(_ID_COLUMNS)))

    rows = b.side(f"ngrams of {b.index}", module.key_proj.in_features)
    keys, value = b.rows(b.project(rows, module.key_proj, module.value_proj)).split(
        b.hidden.size, size
    )
    keys, queries = (
        b.rows(b.norm(keys, module.norm_key)),
        b.rows(b.norm(b.hidden, module.norm_query)),
    )
    fits = b.new_rows(module.hc_count).heads(1)
    b.ops.append(ops.Combine(keys.heads(size), queries.heads(size), fits, scale=size**-0.5))
    gated = b.rows(b.combine(value, fits, activation=Activation.SIGMOID_OF_ROOT))
    mixed = convolve(b, [b.rows(b.norm(gated, module.norm_conv))], module.conv1d, "silu")
    return b.sum(b.combine(gated), b.combine(mixed))


def _row_numbers(table: Any, ids: np.ndarray) -> np.ndarray:
    """[tokens, heads], for the ids after the first `ngram_size - 1`. N-grams stop at an EOS."""
    context, multipliers = table.ngram_size - 1, table.layer_multipliers.cpu().numpy()
    hashes, has_ended = [ids[context:] * multipliers[0]], np.zeros(len(ids) - context, bool)
    for back in range(1, context + 1):
        earlier = ids[context - back : -back]
        has_ended |= earlier == table.eos_token_id
        hashes.append(
            hashes[-1] ^ np.where(has_ended, table.eos_token_id, earlier) * multipliers[back]
        )
    by_head = np.stack(hashes[1:], axis=1).repeat(table.heads_per_ngram, axis=1)
    sizes, offsets = table.ngram_heads_vocab_sizes.cpu(), table.ngram_heads_offsets.cpu()
    return by_head % sizes.numpy() + offsets.numpy()  # type: ignore[no-any-return]


def look_up_ngrams(decoder: Any, inputs: Inputs) -> dict[str, torch.Tensor]:
    if not decoder.config.ple_layer_ids:
        return {}
    given = inputs.options.get("ple_input_ids")
    given = inputs.ids if given is None else given
    given = decoder.reverse_embedding(inputs.embeddings) if given is None else given
    ids = inputs.pack(given.long()[..., None]).cpu()
    found = {"ids": (ids + 1.0).expand(-1, _ID_COLUMNS)}
    for index in (number - 1 for number in decoder.config.ple_layer_ids):
        table, numbers = decoder.layers[index].ple.ple_embedding, []
        parts = ids[:, 0].split([count for _, count in inputs.sequences])
        for (state, _), new in zip(inputs.sequences, parts, strict=True):
            before = (
                state.read_recurrent(state.layout.recurrent[index][0])[0, 1:].long().cpu().numpy()
                - 1
            )
            before[before < 0] = table.eos_token_id
            numbers.append(_row_numbers(table, np.concatenate((before, new.numpy()))))
        rows = table.ngram_embedding(torch.from_numpy(np.concatenate(numbers)))
        found[f"ngrams of {index}"] = rows.flatten(1)
    return found
