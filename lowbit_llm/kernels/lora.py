"""A low-rank adapter, laid out as the fused layers read it."""

import math

import torch
import torch.nn.functional as F

from . import structs
from .structs import GROUP_SIZE, PANEL_ROWS


def _in_panels(
    matrix: torch.Tensor, depth_step: int, peak: float | None = None
) -> tuple[torch.Tensor, float]:
    """float16 [panels, depth, 16], and the power of two that brought it into that range."""
    size = 2.0 ** math.frexp(matrix.abs().max().item() if peak is None else peak)[1]
    padding = 0, -matrix.shape[1] % depth_step, 0, -len(matrix) % PANEL_ROWS
    panels = F.pad(matrix / size, padding).unflatten(0, (-1, PANEL_ROWS))
    return panels.mT.to(torch.float16).contiguous(), size


def describe_lora(
    matrix: structs.Matrix, down: torch.Tensor, up: torch.Tensor, up_peak: float | None = None
) -> tuple[structs.Adapter, list[torch.Tensor]]:
    """For down [rank, columns] and up [rows, rank]. Also gives the tensors that it points to.

    Given the largest |up| of a whole adapter, some of its rows are rounded as they are there.
    """
    rank = len(down)
    if (down.shape, up.shape) != ((rank, matrix.columns), (matrix.rows, rank)):
        raise ValueError("its adapter does not have the sizes of its weight")
    if rank > structs.MAX_ADAPTER_RANK or not (down.is_cpu and up.is_cpu):
        raise ValueError(f"its adapter is off the CPU or above rank {structs.MAX_ADAPTER_RANK}")
    down, down_size = _in_panels(down, GROUP_SIZE)
    up, up_size = _in_panels(up, PANEL_ROWS, up_peak)
    adapter = structs.Adapter(down.data_ptr(), up.data_ptr(), up.shape[1], down_size * up_size)
    return adapter, [down, up]
