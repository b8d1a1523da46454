"""The formats. Saved checkpoints depend on every field but `targets`: add rows, never edit them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..kernels import structs
from ..kernels.structs import GROUP_SIZE, GROUPS_PER_FACTOR, PANEL_ROWS, Minimum, ScaleType

NARROW_BOUND = 32
# The inner loops that the kernels have: bits, whether levels are narrow, and parts.
_LAYOUTS = {
    *((bits, True, 1) for bits in (2, 3, 4, 5, 6)),
    *((bits, True, 2) for bits in (4, 5)),
    *((bits, True, 4) for bits in (2, 3, 4, 6)),
    *((bits, False, parts) for bits in (4, 8) for parts in (1, 2)),
    (3, False, 4),
}
_SCALE_BYTES = {ScaleType.HALF: 2, ScaleType.FLOAT: 4, ScaleType.BYTE: 1, ScaleType.EXPONENT: 1}


@dataclass(frozen=True)
class Format:
    """A weight is scale * level (+ minimum). Each 64 inputs of a row have `parts` scales."""

    name: str
    bits: int
    levels: tuple[int, ...]  # by code
    # The quantizer maps a group's largest weight to each of these levels and keeps the best.
    # A format without any only holds weights that were rounded elsewhere.
    targets: tuple[float, ...] = ()
    minimum: Minimum = Minimum.NONE
    # Columns are scaled by importance, and each group is rotated by a Hadamard matrix.
    rotated: bool = False
    parts: int = 1
    scale_type: ScaleType = ScaleType.HALF

    def __post_init__(self) -> None:
        layout = self.bits, self.level_bound <= NARROW_BOUND, self.parts
        if layout not in _LAYOUTS or (self.minimum and self.parts > 2 and self.bits > 2):
            raise ValueError(f"The kernels have no layout for {self.name}.")

    @property
    def level_bound(self) -> int:
        return max(map(abs, self.levels))

    @property
    def headroom(self) -> float:
        """The first 24 of every 32 inputs are rounded to within 127 divided by this.

        Such an input plus any level then fits a byte, so that products can pair up. It is 1 where
        that would cost much precision. Rotated inputs have no outliers, and seldom come so far.
        """
        if self.level_bound > (NARROW_BOUND if self.rotated else 16) or self.parts > 2:
            return 1.0
        return 127 / (min(128 + min(self.levels), 127 - max(self.levels)) + 0.49)

    @property
    def fields(self) -> int:
        """Scales, and perhaps minimums."""
        return 2 if self.minimum else 1

    @property
    def header_bytes(self) -> int:
        return PANEL_ROWS * self.fields * self.parts * _SCALE_BYTES[self.scale_type]

    @property
    def block_bytes(self) -> int:
        """For 16 rows of 64 weights."""
        return self.header_bytes + PANEL_ROWS * GROUP_SIZE * self.bits // 8

    @property
    def factor_bytes(self) -> int:
        """Before every four blocks."""
        return 2 * PANEL_ROWS * self.fields * (self.scale_type == ScaleType.BYTE)

    def panel_bytes(self, groups: int) -> int:
        return groups * self.block_bytes + -(-groups // GROUPS_PER_FACTOR) * self.factor_bytes

    def with_float_scales(self) -> "Format":
        name = self.name.removesuffix(".f32") + ".f32"
        return replace(self, name=name, targets=(), scale_type=ScaleType.FLOAT)

    def to_struct(self) -> structs.Format:
        table = (self.levels * 4)[:16] if self.bits <= 5 else ()
        settings = self.scale_type, self.minimum, self.rotated, self.level_bound, self.headroom
        return structs.Format(self.bits, self.parts, *settings, table)


def _rotated(name: str, levels: tuple[int, ...], lowest: float, highest: float) -> Format:
    """A group's largest weight is tried at these multiples of either end of the levels."""
    multiples = [lowest + (highest - lowest) * i / 7 for i in range(8)]
    targets = tuple(end * multiple for end in (levels[0], levels[-1]) for multiple in multiples)
    return Format(name, len(levels).bit_length() - 1, levels, targets, rotated=True)


def _signed(bits: int) -> tuple[int, ...]:
    return tuple(range(-(2 ** (bits - 1)), 2 ** (bits - 1)))


def _unsigned(bits: int) -> tuple[int, ...]:
    return tuple(range(2**bits))


def _with_signs(magnitudes: Sequence[int]) -> tuple[int, ...]:
    return (*magnitudes, *(-magnitude for magnitude in magnitudes))


# Fitted to Gaussian groups, which is what rotation produces. Staying within +-32 lets AVX2 sum a
# whole group in 16 bits, and rounds as well as a table twice as fine.
_GAUSSIAN_2 = (-32, -11, 5, 24)
_GAUSSIAN_3 = (-32, -20, -12, -5, 1, 8, 16, 26)
_GAUSSIAN_4 = (-32, -24, -19, -15, -11, -8, -5, -2, 1, 4, 7, 10, 13, 17, 22, 29)
# The NormalFloat quantiles (Dettmers et al., 2023), times 127.
_NF4 = (-127, -88, -67, -50, -36, -23, -12, 0, 10, 20, 31, 43, 56, 71, 92, 127)
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# These two have six levels, and repeat one to fill three bits.
_IQ1_TIMES_8, _IQ2 = _with_signs((1, 7, 9, 9)), _with_signs((8, 25, 43, 43))
_IQ3_XXS_HALVED = (2, 6, 10, 14, 18, 22, 26, 31)
_E2M1_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

# What float weights can be converted to.
FORMATS = {
    format.name: format
    for format in (
        _rotated("int4", _GAUSSIAN_4, 0.9, 1.1),
        _rotated("int3", _GAUSSIAN_3, 0.92, 1.4),
        _rotated("int2", _GAUSSIAN_2, 1.2, 2.1),
        _rotated("int5", _signed(5), 0.92, 1.08),
        _rotated("int6", _signed(6), 0.92, 1.02),
        _rotated("int8", _signed(8), 0.96, 1.0),
        Format("sym_int4", 4, _signed(4), (-8,)),
        Format("asym_int4", 4, _unsigned(4), (15,), Minimum.PLAIN),
        Format("nf4", 4, _NF4, (127,)),
        Format("sym_int8", 8, _signed(8), (127,)),
    )
}

# These hold other programs' weights exactly.
_FOREIGN = (
    Format("q4_0", 4, _signed(4), parts=2),
    Format("q4_1", 4, _unsigned(4), minimum=Minimum.PLAIN, parts=2),
    Format("q5_0", 5, _signed(5), parts=2),
    Format("q5_1", 5, _unsigned(5), minimum=Minimum.PLAIN, parts=2),
    Format("q8_0", 8, _signed(8), parts=2),
    Format("q2_k", 2, _unsigned(2), minimum=Minimum.PLAIN, parts=4, scale_type=ScaleType.BYTE),
    Format("q3_k", 3, _signed(3), parts=4, scale_type=ScaleType.BYTE),
    Format("q4_k", 4, _unsigned(4), minimum=Minimum.PLAIN, parts=2, scale_type=ScaleType.BYTE),
    Format("q5_k", 5, _unsigned(5), minimum=Minimum.PLAIN, parts=2, scale_type=ScaleType.BYTE),
    Format("q6_k", 6, _signed(6), parts=4, scale_type=ScaleType.BYTE),
    Format("iq1", 3, _IQ1_TIMES_8, parts=4, scale_type=ScaleType.BYTE),
    Format("iq2", 3, _IQ2, parts=4, scale_type=ScaleType.BYTE),
    Format("iq3_xxs", 4, _with_signs(_IQ3_XXS_HALVED), parts=2, scale_type=ScaleType.BYTE),
    Format("iq3_s", 4, _with_signs(range(1, 16, 2)), parts=2, scale_type=ScaleType.BYTE),
    Format("iq4_nl", 4, _IQ4, parts=2),
    Format("iq4_xs", 4, _IQ4, parts=2, scale_type=ScaleType.BYTE),
    Format("mxfp4", 4, _E2M1_DOUBLED, parts=2, scale_type=ScaleType.EXPONENT),
    Format("nvfp4", 4, _E2M1_DOUBLED, parts=4),
    # With zero points, as GPTQ and AWQ have them, per 64 or 32 weights.
    Format("zero_int4", 4, _signed(4), minimum=Minimum.IN_STEPS),
    Format("zero_int4_32", 4, _signed(4), minimum=Minimum.IN_STEPS, parts=2),
    Format("zero_int8", 8, _signed(8), minimum=Minimum.IN_STEPS),
    Format("zero_int8_32", 8, _signed(8), minimum=Minimum.IN_STEPS, parts=2),
)

# What a checkpoint can hold. Scales that float16 would round are kept in float32.
STORED_FORMATS = {
    variant.name: variant
    for format in (*FORMATS.values(), *_FOREIGN)
    for variant in (format, format.with_float_scales())
    if variant is format or (format.scale_type == ScaleType.HALF and not format.rotated)
}


def find_format(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"Unknown low-bit format {name!r}. Choose one of: {', '.join(FORMATS)}.")
    return FORMATS[name]
