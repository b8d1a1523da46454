"""The indexer of sparse attention. A page has float16 keys [size, slots] for each layer."""

import triton
import triton.language as tl

from ...devices.triton_kernels import follow_last_kernel, head_at
from .attention_kernels import as_halves, page_table, to_half
from .tables import PAGE_TOKENS


@triton.jit
def _keys_in(table, page, layer, size, SLOTS: tl.constexpr):
    keys = tl.multiple_of(tl.load(table + page).to(tl.pointer_type(tl.float16)), 16)
    return keys + layer * size * SLOTS


@triton.jit(do_not_specialize=["pool", "layer"])
def write_key(keys, tokens, sequences, pool, layer, run, SLOTS: tl.constexpr, SIZE: tl.constexpr):
    follow_last_kernel()
    row, column = tl.program_id(0), tl.arange(0, SIZE)
    sequence, position = tl.load(tokens.sequence + row), tl.load(tokens.position + row)
    if (sequence < 0) | ((position + 1) % run != 0):
        return
    table = page_table(sequences, sequence, pool)
    to = _keys_in(table, position // PAGE_TOKENS, layer, keys.size, SLOTS)
    key = to_half(tl.load(head_at(keys, row, 0) + column, column < keys.size, 0))
    tl.store(to + column * SLOTS + position % PAGE_TOKENS // run, key, column < keys.size)


@triton.jit(do_not_specialize=["pool", "layer", "most_runs"])
def score_runs(
    queries, head_weights, tokens, sequences, scores, pool, layer, most_runs, heads, run,
    SLOTS: tl.constexpr, SIZE: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """Some pages for one token. `scores` [rows, most_runs] get integers that sort as they would."""
    follow_last_kernel()
    row, head, column = tl.program_id(0), tl.arange(0, HEADS)[:, None], tl.arange(0, SIZE)
    sequence = tl.load(tokens.sequence + row)
    if sequence < 0:
        return
    runs, slot = (tl.load(tokens.position + row).to(tl.int32) + 1) // run, tl.arange(0, SLOTS)
    exists, table = column < queries.size, page_table(sequences, sequence, pool)
    at = head_at(queries, row, head) + column[None, :]
    query, weight = as_halves(tl.load(at, (head < heads) & exists[None, :], 0))
    if head_weights is not None:
        weight *= tl.load(head_at(head_weights, row, 0) + head, head < heads, 0)
    pages = (runs * run + PAGE_TOKENS - 1) // PAGE_TOKENS
    for page in range(tl.program_id(1), pages, tl.num_programs(1)):
        keys = _keys_in(table, page, layer, queries.size, SLOTS) + column[:, None] * SLOTS
        products = tl.dot(query, tl.load(keys + slot[None, :], exists[:, None], 0))
        score = tl.sum(tl.where(products < 0, 0.0, products) * weight, 0)
        score = tl.where(score == score, tl.where(score == 0, 0.0, score), -float("inf"))
        bits, number = score.to(tl.int32, bitcast=True), page * PAGE_TOKENS // run + slot
        ends_here = number < tl.minimum(runs, (page + 1) * PAGE_TOKENS // run)
        to = scores + row.to(tl.int64) * most_runs + number
        tl.store(to, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), ends_here)


@triton.jit
def _count_above(scores, runs, bar, BLOCK: tl.constexpr):
    counts = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, runs, BLOCK):
        number = first + tl.arange(0, BLOCK)
        counts += ((tl.load(scores + number, number < runs, 0) > bar) & (number < runs)).to(
            tl.int32
        )
    return tl.sum(counts)


@triton.jit(do_not_specialize=["most_runs"])
def choose_runs(scores, tokens, chosen, most_runs, run, BLOCK: tl.constexpr):
    """One token. It finds the least score that is chosen by bisection. Of equals, the first win."""
    follow_last_kernel()
    row = tl.program_id(0)
    if tl.load(tokens.sequence + row) < 0:
        return
    runs = (tl.load(tokens.position + row).to(tl.int32) + 1) // run
    own, to = scores + row.to(tl.int64) * most_runs, head_at(chosen, row, 0)
    least, step = tl.full((), -(2**31), tl.int64), tl.full((), 2**31, tl.int64)
    for _ in range(tl.where(runs > chosen.size, 32, 0)):
        are_enough = _count_above(own, runs, (least + step - 1).to(tl.int32), BLOCK) >= chosen.size
        least, step = tl.where(are_enough, least + step, least), step // 2
    bar = least.to(tl.int32)
    ties, count = chosen.size - _count_above(own, runs, bar, BLOCK), row * 0
    for first in range(0, runs, BLOCK):
        number = first + tl.arange(0, BLOCK)
        score = tl.load(own + number, number < runs, 0)
        is_tie = ((score == bar) & (number < runs)).to(tl.int32)
        is_chosen = ((score > bar) & (number < runs)) | (
            (is_tie != 0) & (tl.cumsum(is_tie, 0) <= ties)
        )
        place = count + tl.cumsum(is_chosen.to(tl.int32), 0) - 1
        tl.store(to + place, number.to(tl.float32), is_chosen)
        ties, count = ties - tl.sum(is_tie), count + tl.sum(is_chosen.to(tl.int32))
    for first in range(count, chosen.size, BLOCK):
        place = first + tl.arange(0, BLOCK)
        tl.store(to + place, float("inf"), place < chosen.size)
