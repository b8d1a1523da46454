"""Chooses experts, and lists each one's tokens, so that the host never has to see the choice."""

import triton
import triton.language as tl

from ...devices.triton_kernels import follow_last_kernel, head_at


@triton.jit
def _first_best(keys, numbers, last):
    """The number of the first of the largest keys. It is at most `last`, even if they are NaN."""
    return tl.min(tl.where(keys == tl.max(keys), tl.minimum(numbers, last), last))


@triton.jit
def route(
    scores, routing, bias, expert_scales, groups, chosen_groups, epsilon, scale,
    IS_SIGMOID: tl.constexpr, RENORMALIZES: tl.constexpr, BEST_OF_GROUP: tl.constexpr,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, CHOSEN: tl.constexpr,
):  # fmt: skip
    """One token. Its scores are held as [GROUPS, SIZE]."""
    follow_last_kernel()
    token, size, count = tl.program_id(0), scores.size // groups, routing.size // 2
    group, within = tl.arange(0, GROUPS)[:, None], tl.arange(0, SIZE)[None, :]
    exists = (group < groups) & (within < size)
    expert = tl.where(exists, group * size + within, scores.size)
    values = tl.load(head_at(scores, token, 0) + expert, exists, -float("inf"))
    if IS_SIGMOID:
        values = tl.sigmoid(values)
    else:
        values = tl.exp(values - tl.max(values))
        values /= tl.sum(values)
    keys = values
    if bias is not None:
        keys += tl.load(bias + expert, exists, 0)
    keys = tl.where(exists, keys, -float("inf"))
    if GROUPS > 1:
        merit = tl.max(keys, 1, keep_dims=True)
        if BEST_OF_GROUP == 2:
            place = tl.min(tl.where(keys == merit, within, SIZE), 1, keep_dims=True)
            merit += tl.max(tl.where(within == place, -float("inf"), keys), 1, keep_dims=True)
        other, others_merit = tl.trans(group), tl.trans(merit)
        is_better = (others_merit > merit) | ((others_merit == merit) & (other < group))
        standing = tl.sum(is_better.to(tl.int32), 1, keep_dims=True)
        keys = tl.where(standing < chosen_groups, keys, -float("inf"))
    ranks = tl.arange(0, CHOSEN)
    shares, chosen = tl.zeros((CHOSEN,), tl.float32), tl.zeros((CHOSEN,), tl.int32)
    for rank in range(count):
        best = _first_best(keys, expert, scores.size - 1)
        shares = tl.where(ranks == rank, tl.sum(tl.where(expert == best, values, 0)), shares)
        chosen = tl.where(ranks == rank, best, chosen)
        keys = tl.where(expert == best, -float("inf"), keys)
    if RENORMALIZES:
        shares /= tl.sum(shares) + epsilon
    shares *= scale
    if expert_scales is not None:
        shares *= tl.load(expert_scales + chosen)
    tl.store(head_at(routing, token, 0) + ranks, shares, ranks < count)
    tl.store(head_at(routing, token, 0) + count + ranks, chosen.to(tl.float32), ranks < count)


@triton.jit(do_not_specialize=["tokens"])
def list_slots(routing, sequence_of, lists, tokens, BY_SLOT: tl.constexpr, BLOCK: tl.constexpr):
    """Each program fills a row of the multiply's `lists`: that of its expert.

    BY_SLOT, for fewer slots than experts, a row stands for a slot instead. An expert's first slot
    lists them all, and its others list none. Nor do those of expert -1.
    """
    follow_last_kernel()
    own, per_token = tl.program_id(0), routing.size // 2
    listed, expert = lists + own * (2 + tokens), own
    if BY_SLOT:
        expert = tl.load(head_at(routing, own // per_token, 0) + per_token + own % per_token)
        expert = expert.to(tl.int32)
    count, earlier = own * 0, own * 0
    for first in range(0, tokens * per_token, BLOCK):
        slot = first + tl.arange(0, BLOCK)
        token = slot // per_token
        is_real = tl.load(sequence_of + token, token < tokens, -1) >= 0
        at = head_at(routing, token, 0) + per_token + slot % per_token
        matches = is_real & (tl.load(at, is_real, 0).to(tl.int32) == expert)
        place = count + tl.cumsum(matches.to(tl.int32), 0) - 1
        # With NaN scores, a token may have chosen an expert twice.
        tl.store(listed + 2 + place, slot, matches & (place < tokens))
        count += tl.sum(matches.to(tl.int32))
        if BY_SLOT:
            earlier += tl.sum((matches & (slot < own)).to(tl.int32))
    tl.store(listed, expert)
    tl.store(listed + 1, tl.where((earlier == 0) & (expert >= 0), tl.minimum(count, tokens), 0))
