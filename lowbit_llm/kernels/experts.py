"""A mixture of experts, for layers that are not fused as a whole."""

import torch

from . import structs
from .library import call, dense, empty_floats, float_pointer


def padded_rows(rows: int) -> int:
    """Each expert's rows start a panel."""
    return rows + -rows % structs.PANEL_ROWS


def check_experts(experts: structs.Experts) -> None:
    hidden, width = experts.hidden_size, experts.down.columns
    rows = (1 + experts.has_up) * width
    fits = (
        experts.gate_up.columns == hidden
        and experts.gate_up.rows >= (experts.count - 1) * padded_rows(rows) + rows
        and experts.down.rows >= (experts.count - 1) * padded_rows(hidden) + hidden
        and 0 < experts.per_token <= experts.count
    )
    if not fits:
        raise ValueError("its experts do not have the sizes that the config gives")


def run_experts(
    experts: structs.Experts, inputs: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor
) -> torch.Tensor:
    """inputs [tokens, hidden size]; `chosen` experts and their `shares` are [tokens, per token]."""
    check_experts(experts)
    tokens = len(inputs)
    if chosen.shape != shares.shape:
        raise ValueError("The router gave another number of shares than of experts.")
    inputs, routing = dense(inputs), dense(torch.cat((shares.float(), chosen.float()), dim=1))
    pointer = float_pointer(inputs, tokens, experts.hidden_size)
    routes = float_pointer(routing, tokens, 2 * experts.per_token)
    output = empty_floats(tokens, experts.hidden_size)
    if tokens:
        lowest, highest = chosen.aminmax()
        if not 0 <= lowest <= highest < experts.count:
            raise ValueError(f"The router chose experts outside 0 to {experts.count - 1}.")
        call("lowbit_run_experts", experts, pointer, tokens, routes, output.data_ptr())
    return output
