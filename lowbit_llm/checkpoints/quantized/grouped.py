"""Integers with a scale, and perhaps a zero point, for each group of inputs."""

from collections.abc import Callable

import torch

from ...formats import STORED_FORMATS
from ...formats.panels import Fields
from ...formats.rounded import RoundedMatrix
from ...kernels.structs import GROUP_SIZE
from ...nn.sources import ComputedSource, RoundedSource
from .settings import Settings, stated

Layer = dict[str, torch.Tensor]

# By the bits that hold a code, whether zero points vary, and the weights to a scale.
_FORMAT_NAMES = {
    (4, False, 64): "sym_int4",
    (4, False, 32): "q4_0",
    (4, True, 64): "zero_int4",
    (4, True, 32): "zero_int4_32",
    (8, False, 64): "sym_int8",
    (8, False, 32): "q8_0",
    (8, True, 64): "zero_int8",
    (8, True, 32): "zero_int8_32",
}


def grouped_matrix(
    read_codes: Callable[[torch.Tensor], torch.Tensor],
    columns: int,
    bits: int,
    scales: torch.Tensor,
    zeros: torch.Tensor | int,
    groups: torch.Tensor | int,
    release: Callable[[], None],
) -> torch.Tensor:
    """A weight is scale * (code - zero). `scales` and `zeros` are [rows, groups].

    `read_codes` gives uint8 [rows, at least columns] for row numbers. `groups` is each column's
    group, or the size of a group.
    """
    rows, count = scales.shape
    if not 0 < bits <= 8 or 0 in (rows, count, columns) or not scales.is_floating_point():
        raise ValueError(f"it has {bits} bits and scales of shape {tuple(scales.shape)}")
    if read_codes(torch.tensor([rows - 1])).shape[1] < columns:
        raise ValueError(f"its codes do not fill {columns} columns")
    groups = torch.arange(columns) // groups if isinstance(groups, int) else groups.long()
    if groups.shape != (columns,) or groups.min() < 0 or groups.max() != count - 1:
        raise ValueError(f"its {columns} columns do not fall into its {count} groups")
    if isinstance(zeros, torch.Tensor) and zeros.shape != scales.shape:
        raise ValueError("its zero points do not match its scales")
    width = 4 if bits <= 4 else 8
    middle = 2 ** (width - 1)
    has_zeros = bool((torch.as_tensor(zeros) != middle).any())
    zero_points = torch.as_tensor(zeros).expand(rows, count)

    in_order, order = groups.sort(stable=True)
    size = next(
        (
            n
            for n in (64, 32)
            if torch.equal(in_order, in_order[::n].repeat_interleave(n)[:columns])
        ),
        None,
    )
    if size is None:

        def values() -> torch.Tensor:
            codes = read_codes(torch.arange(rows))[:, :columns].float()
            return (codes - zero_points[:, groups]) * scales.float()[:, groups]

        return ComputedSource.of(
            (rows, columns), values, "groups of under 32 weights", "sym_int8", release
        )

    format = STORED_FORMATS[_FORMAT_NAMES[width, has_zeros, size]]
    if scales.dtype != torch.float16 and not torch.equal(scales.half().float(), scales.float()):
        format = format.with_float_scales()
    input_order = None if torch.equal(in_order, groups) else order
    parts = torch.arange(-(-columns // GROUP_SIZE) * format.parts)
    group_of_part = in_order[(parts * size).clamp(max=columns - 1)]

    def read(wanted: torch.Tensor) -> Fields:
        codes = read_codes(wanted)[:, :columns]
        entries = [
            scales[wanted].float(),
            *([middle - zero_points[wanted].float()] if has_zeros else []),
        ]
        return Fields(
            codes if input_order is None else codes[:, input_order],
            torch.stack(entries, -1)[:, group_of_part],
        )

    return RoundedSource.of(RoundedMatrix(format, rows, columns, read, 1.0, input_order, release))


def _size_that_fits(length: int, count: int, sizes: list[int]) -> int:
    """Of the `count` runs that cover `length`. It is never guessed, as the last may be short."""
    fitting = {size for size in sizes if size > 0 and -(-length // size) == count}
    if count == 1 or not fitting and length % count == 0:
        return length // count
    if len(fitting) != 1:
        raise ValueError(f"its config does not say how {count} scales divide {length} weights")
    return fitting.pop()


def _stated_blocks(settings: Settings, axis: int) -> list[int]:
    blocks = stated(settings, "weight_block_size", "block_structure")
    is_fp8 = settings.get("quant_method") == "fp8"
    return [block[axis] for block in blocks] or [128] * is_fp8  # transformers' default


def group_size(columns: int, groups: int, settings: Settings) -> int:
    sizes = stated(settings, "group_size", "q_group_size")
    return _size_that_fits(columns, groups, sizes + _stated_blocks(settings, 1))


def block_size(rows: int, blocks: int, settings: Settings) -> int:
    return _size_that_fits(rows, blocks, _stated_blocks(settings, 0))


def block_of_row(rows: int, blocks: int, settings: Settings) -> torch.Tensor:
    return torch.arange(rows) // block_size(rows, blocks, settings)
