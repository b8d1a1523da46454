"""Operations on matrices and rows. A row's result never depends on the other rows."""

import ctypes
from collections.abc import Sequence

import torch

from . import structs
from .library import call, dense, empty_floats, float_pointer


def quantize_rows(
    matrix: structs.Matrix,
    targets: Sequence[float],
    source: torch.Tensor,
    first_row: int,
    feedback: torch.Tensor | None = None,
) -> None:
    """Packs `source` into the rows from `first_row`: whole panels, or all that remain."""
    end = first_row + len(source)
    whole_panels = end == matrix.rows or end % structs.PANEL_ROWS == 0
    if (
        first_row % structs.PANEL_ROWS
        or not whole_panels
        or not 0 <= first_row <= end <= matrix.rows
    ):
        raise ValueError(f"rows {first_row} to {end} are not whole panels of {matrix.rows} rows")
    array = (ctypes.c_float * len(targets))(*targets)
    rounding = structs.Rounding(ctypes.addressof(array), len(targets))
    if not targets or (feedback is not None and len(targets) % 4):
        raise ValueError("weights cannot be rounded to this format in this way")
    if feedback is not None:
        columns = matrix.columns + -matrix.columns % structs.GROUP_SIZE
        rounding.feedback_stride = max(columns, feedback.shape[-1])
        rounding.feedback = float_pointer(feedback, columns, rounding.feedback_stride)
    pointer = float_pointer(source, len(source), matrix.columns)
    call("lowbit_quantize", matrix, rounding, pointer, first_row, len(source))


def check_row(token: int, rows: int) -> None:
    if not 0 <= token < rows:
        raise IndexError(
            f"token id {token} is outside this embedding's {rows} rows. "
            "Use the tokenizer that belongs to the model."
        )


def decode_rows(matrix: structs.Matrix, rows: torch.Tensor) -> torch.Tensor:
    """The float values of the listed rows: [*rows.shape, columns]."""
    if rows.dtype not in (torch.int64, torch.int32) or not rows.is_cpu:
        raise TypeError(f"token ids must be integers on the CPU, not {rows.dtype} on {rows.device}")
    rows = dense(rows.long())
    output = empty_floats(*rows.shape, matrix.columns)
    if rows.numel():
        for extreme in (rows,) if rows.numel() == 1 else rows.aminmax():
            check_row(int(extreme), matrix.rows)
        call("lowbit_decode_rows", matrix, rows.data_ptr(), rows.numel(), output.data_ptr())
    return output


def decode_transposed(matrix: structs.Matrix) -> torch.Tensor:
    """All float values, as [columns, rows]. It is several times quicker than by rows."""
    output = empty_floats(matrix.columns, matrix.rows)
    call("lowbit_decode_transposed", matrix, output.data_ptr())
    return output


def _rows_of(inputs: torch.Tensor, width: int) -> tuple[torch.Tensor, int]:
    """`inputs` as dense float32, and how many rows it has."""
    if inputs.shape[-1:] != (width,):
        raise ValueError(f"this layer takes {width} features, not shape {tuple(inputs.shape)}")
    if inputs.dtype is torch.float32 and inputs.is_cpu:
        return dense(inputs), inputs.numel() // width
    if not inputs.is_cpu or not inputs.is_floating_point():
        raise TypeError(f"this layer takes CPU floats, not {inputs.dtype} on {inputs.device}")
    return dense(inputs.float()), inputs.numel() // width


def linear(matrix: structs.Matrix, inputs: torch.Tensor) -> torch.Tensor:
    """inputs [..., columns] times the packed matrix, plus its bias: float32 [..., rows]."""
    inputs, tokens = _rows_of(inputs, matrix.columns)
    output = empty_floats(*inputs.shape[:-1], matrix.rows)
    if tokens:
        call("lowbit_linear", matrix, inputs.data_ptr(), tokens, output.data_ptr())
    return output


def float_linear(weight: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    """inputs [..., columns] times a float32 weight [rows, columns]."""
    rows, columns = weight.shape
    inputs, tokens = _rows_of(inputs, columns)
    output = empty_floats(*inputs.shape[:-1], rows)
    pointer = float_pointer(weight, rows, columns)
    call(
        "lowbit_float_linear", pointer, rows, columns, inputs.data_ptr(), tokens, output.data_ptr()
    )
    return output
