"""The formats. Saved checkpoints depend on every field but `targets`: add rows, never edit them."""

from dataclasses import dataclass

from ..kernels import structs


@dataclass(frozen=True)
class Format:
    """A weight is scale * level (+ minimum), with one scale per 64 inputs of a row."""

    name: str
    bits: int
    levels: tuple[int, ...]  # by code, ascending
    # The quantizer maps a group's largest weight to each of these levels and keeps the best.
    targets: tuple[float, ...]
    has_minimum: bool = False
    # Columns are scaled by importance, and each group is rotated by a Hadamard matrix.
    rotated: bool = False

    @property
    def level_bound(self) -> int:
        return max(-self.levels[0], self.levels[-1])

    @property
    def block_bytes(self) -> int:
        """For 16 rows of 64 weights."""
        row_bytes = structs.GROUP_SIZE * self.bits // 8 + (4 if self.has_minimum else 2)
        return structs.PANEL_ROWS * row_bytes

    def to_struct(self) -> structs.Format:
        table = self.levels if self.bits == 4 else ()
        return structs.Format(self.bits, self.has_minimum, self.rotated, self.level_bound, table)


def _around(ends: tuple[int, int], lowest: float, highest: float) -> tuple[float, ...]:
    return tuple(end * (lowest + (highest - lowest) * i / 7) for end in ends for i in range(8))


# Fitted to Gaussian groups, which is what rotation produces. Staying within +-32 lets AVX2 sum a
# whole group in 16 bits, and rounds as well as a table twice as fine.
_GAUSSIAN_LEVELS = (-32, -24, -19, -15, -11, -8, -5, -2, 1, 4, 7, 10, 13, 17, 22, 29)
# The NormalFloat quantiles (Dettmers et al., 2023), times 127.
_NF4_LEVELS = (-127, -88, -67, -50, -36, -23, -12, 0, 10, 20, 31, 43, 56, 71, 92, 127)

FORMATS = {
    format.name: format
    for format in (
        Format("int4", 4, _GAUSSIAN_LEVELS, _around((-32, 29), 0.9, 1.1), rotated=True),
        Format("int6", 6, tuple(range(-32, 32)), _around((-32, 31), 0.92, 1.02), rotated=True),
        Format("sym_int4", 4, tuple(range(-8, 8)), (-8,)),
        Format("asym_int4", 4, tuple(range(16)), (15,), has_minimum=True),
        Format("nf4", 4, _NF4_LEVELS, (127,)),
        Format("sym_int8", 8, tuple(range(-128, 128)), (127,)),
    )
}


def find_format(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"Unknown low-bit format {name!r}. Choose one of: {', '.join(FORMATS)}.")
    return FORMATS[name]
