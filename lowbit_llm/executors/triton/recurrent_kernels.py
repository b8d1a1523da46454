"""Layers with a running state, laid out as on the CPU. The first axis of a grid counts sequences.

Prompts take the same steps as decoding, token by token. The last, tentative tokens go into a log
instead of the state, and the next step applies those that were accepted.
"""

import triton
import triton.language as tl

from ...devices.triton_kernels import follow_last_kernel, head_at
from .rowwise_kernels import gated, softplus
from .tables import (
    FIRST_ROW,
    LOG,
    LOG_WIDTH,
    LOGGED,
    NEW_LOG,
    NEW_STATE,
    SEQUENCE_WORDS,
    STATE,
    STATE_COLUMNS,
    TENTATIVE,
    TOKENS,
)


@triton.jit
def _floats(sequence, FIELD: tl.constexpr):
    return tl.load(sequence + FIELD).to(tl.pointer_type(tl.float32))


@triton.jit
def _inputs(source, sequence, token, channel, exists, state_at, log_at, reach, channels):
    """[tokens, channels]. Negative tokens lie in the log and, before that, in the state."""
    entry = token + tl.load(sequence + LOGGED)
    row, head = tl.load(sequence + FIRST_ROW) + token, channel // source.size
    new = tl.load(head_at(source, row, head) + channel % source.size, exists & (token >= 0), 0)
    at = _floats(sequence, LOG) + entry * tl.load(sequence + LOG_WIDTH) + log_at + channel
    logged = tl.load(at, exists & (token < 0) & (entry >= 0), 0)
    at = _floats(sequence, STATE) + state_at + (entry + reach) * channels + channel
    return tl.where(
        token >= 0, new, tl.where(entry >= 0, logged, tl.load(at, exists & (entry < 0), 0))
    )


@triton.jit(do_not_specialize=["state_at", "log_at"])
def convolve(
    source, weight, bias, output, sequences, state_at, log_at, width, channels, dilation,
    TAPS: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Some of a source's `width` channels. The other arguments start at its first channel."""
    follow_last_kernel()
    sequence = sequences + tl.program_id(0) * SEQUENCE_WORDS
    count, reach = tl.load(sequence + TOKENS).to(tl.int32), (TAPS - 1) * dilation
    if count == 0:
        return
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    firm, rows = count - tl.load(sequence + TENTATIVE).to(tl.int32), tl.arange(0, ROWS)[:, None]
    for first in range(0, count, ROWS):
        token = first + rows
        exists, total = (token < count) & (channel < width), tl.zeros((ROWS, CHANNELS), tl.float32)
        if bias is not None:
            total += tl.load(bias + channel, channel < width, 0)
        for tap in tl.static_range(TAPS):
            earlier = token - reach + tap * dilation
            inputs = _inputs(
                source, sequence, earlier, channel, exists, state_at, log_at, reach, channels
            )
            total += inputs * tl.load(weight + channel * TAPS + tap, channel < width, 0)
        to = head_at(output, tl.load(sequence + FIRST_ROW) + token, 0) + channel
        tl.store(to, gated(total, 1.0, ACTIVATION), exists)
        to = _floats(sequence, NEW_LOG) + (token - firm) * tl.load(sequence + LOG_WIDTH) + log_at
        tl.store(
            to + channel, inputs, exists & (token >= firm)
        )  # the last tap's are the token's own
    # Oldest first, so that a state that is updated in place is read before it is overwritten.
    for first in range(0, reach, ROWS):
        kept = first + rows
        exists, earlier = (kept < reach) & (channel < width), firm - reach + kept
        last = _inputs(
            source, sequence, earlier, channel, exists, state_at, log_at, reach, channels
        )
        tl.debug_barrier()
        tl.store(_floats(sequence, NEW_STATE) + state_at + kept * channels + channel, last, exists)


@triton.jit
def _updated(state, key, correction, decay):
    return state * decay + key[:, None] * correction[None, :]


@triton.jit(do_not_specialize=["state_at", "log_at"])
def recur(
    queries, keys, values, beta, time_step, log_rate, time_step_bias, skip, output, sequences,
    state_at, log_at, heads_per_key, query_scale, least_step, most_step, SIZE: tl.constexpr,
):  # fmt: skip
    """Some columns of one head's state, by the delta rule or, without `beta`, by Mamba 2's scan."""
    follow_last_kernel()
    sequence, head = sequences + tl.program_id(0) * SEQUENCE_WORDS, tl.program_id(1)
    count = tl.load(sequence + TOKENS).to(tl.int32)
    if count == 0:
        return
    row, within = tl.arange(0, SIZE), tl.arange(0, STATE_COLUMNS)
    first_column, exists = tl.program_id(2) * STATE_COLUMNS, row < keys.size
    column, firm = first_column + within, count - tl.load(sequence + TENTATIVE).to(tl.int32)
    own = state_at + (head * values.size + first_column) * keys.size
    own += row[:, None] * STATE_COLUMNS + within[None, :]
    state = tl.load(_floats(sequence, STATE) + own, exists[:, None], 0)
    # An entry of the log has, for each head, the key, the correction of the values, and the decay.
    entry_at, log_width = (
        log_at + head * (keys.size + values.size + 1),
        tl.load(sequence + LOG_WIDTH),
    )
    for index in range(tl.load(sequence + LOGGED).to(tl.int32)):
        entry = _floats(sequence, LOG) + index * log_width + entry_at
        logged_key, logged_decay = (
            tl.load(entry + row, exists, 0),
            tl.load(entry + keys.size + values.size),
        )
        state = _updated(state, logged_key, tl.load(entry + keys.size + column), logged_decay)
    tl.debug_barrier()  # the new state may be the old one's memory
    new_state, first_row = _floats(sequence, NEW_STATE) + own, tl.load(sequence + FIRST_ROW)
    rate, bias = tl.exp(tl.load(log_rate + head)), tl.load(time_step_bias + head)
    for index in range(count):
        if index == firm:
            tl.store(new_state, state, exists[:, None])
        token = first_row + index
        key = tl.load(head_at(keys, token, head // heads_per_key) + row, exists, 0)
        query = tl.load(head_at(queries, token, head // heads_per_key) + row, exists, 0)
        value = tl.load(head_at(values, token, head) + column)
        step = softplus(tl.load(head_at(time_step, token, head)) + bias)
        if beta is None:
            step = tl.where(
                step < least_step, least_step, tl.where(step > most_step, most_step, step)
            )
            decay, correction = tl.exp(-rate * step), step * value
        else:
            key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
            query *= tl.rsqrt(tl.sum(query * query) + 1e-6) * query_scale
            decay = tl.exp(-rate * step)
            correction = value - decay * tl.sum(key[:, None] * state, 0)
            correction *= tl.sigmoid(tl.load(head_at(beta, token, head)))
        state = _updated(state, key, correction, decay)
        result = tl.sum(query[:, None] * state, 0)
        if skip is not None:
            result += tl.load(skip + head) * value
        tl.store(head_at(output, token, head) + column, result)
        if index >= firm:
            new_entry = _floats(sequence, NEW_LOG) + (index - firm) * log_width + entry_at
            tl.store(new_entry + keys.size + column, correction)
            if first_column == 0:
                tl.store(new_entry + row, key, exists)
                tl.store(new_entry + keys.size + values.size, decay)
    if firm == count:
        tl.store(new_state, state, exists[:, None])
