"""Sets of buffer columns as the bits of an integer, and how ranks divide such sets."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate

from ..ops.operands import Slice


def bits_of(run: range) -> int:
    return (1 << run.stop) - (1 << run.start)


def runs_of(bits: int) -> Iterator[range]:
    while bits:
        lowest = bits & -bits
        carried = bits + lowest  # clears the lowest run, and sets the bit above it
        yield range(lowest.bit_length() - 1, (carried & -carried).bit_length() - 1)
        bits &= carried


def even_share(count: int, rank: int, ranks: int) -> range:
    return range(count * rank // ranks, count * (rank + 1) // ranks)


def share_of(bits: int, rank: int, ranks: int) -> int:
    """An even share of the set bits, in their order."""
    share, passed, own = even_share(bits.bit_count(), rank, ranks), 0, 0
    for run in runs_of(bits):
        if inside := run[max(0, share.start - passed) : max(0, share.stop - passed)]:
            own |= bits_of(inside)
        passed += len(run)
    return own


def head_share(groups: int, group_size: int, rank: int, ranks: int) -> tuple[range, range]:
    """A rank's KV heads, and its query heads, of which each KV head serves `group_size`.

    Every rank gets equally many, so shares overlap where the heads do not divide evenly. That costs
    no time, and all ranks' caches have one size, so they come to the same decisions about memory.
    """
    first = groups * rank // ranks
    if groups >= ranks:
        count = -(-groups // ranks)
        first = min(first, groups - count)
        return range(first, first + count), range(first * group_size, (first + count) * group_size)
    place = rank - -(-first * ranks // groups)  # among the ranks that have this KV head
    count = -(-group_size // (ranks // groups))
    start = first * group_size + min(place * count, group_size - count)
    return range(first, first + 1), range(start, start + count)


class ColumnMap:
    """Gives each column of these buffers a bit. No run of bits spans two buffers."""

    def __init__(self, slices: Iterable[Slice]) -> None:
        widths: dict[int, int] = {}
        for each in slices:
            widths[each.buffer] = max(widths.get(each.buffer, 0), max(each.starts) + each.size)
        self.widths: Mapping[int, int] = widths
        starts = accumulate((width + 1 for width in widths.values()), initial=0)
        self._starts = dict(zip(widths, starts, strict=False))

    def bits(self, *slices: Slice) -> int:
        bits = 0
        for each in slices:
            for start in each.starts:
                bits |= bits_of(range(each.size)) << self._starts[each.buffer] + start
        return bits

    def within(self, bits: int, columns: Slice) -> int:
        """Those that lie in plain columns, counted from the first of these."""
        return bits >> self._starts[columns.buffer] + columns.offset & bits_of(range(columns.size))

    def slices(self, bits: int) -> Iterator[Slice]:
        for buffer, width in self.widths.items():
            for run in runs_of(self.within(bits, Slice(buffer, 0, width))):
                yield Slice(buffer, run.start, len(run))
