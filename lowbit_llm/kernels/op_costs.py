"""A profile of the fused layers on the CPU, by kind of op."""

from collections.abc import Iterator
from contextlib import contextmanager

from . import structs
from .library import call


@contextmanager
def op_costs() -> Iterator[dict[str, structs.OpCost]]:
    """Afterwards the dict has the costs of this thread's ops, under names such as "gated_mlp"."""
    costs = (structs.OpCost * len(structs.OpKind))()
    for cost in costs:
        cost.fewest_items = 2**63 - 1
    found: dict[str, structs.OpCost] = {}
    call("lowbit_profile", costs)
    try:
        yield found
    finally:
        call("lowbit_profile", None)
        found |= {kind.name.lower(): costs[kind] for kind in structs.OpKind if costs[kind].calls}
