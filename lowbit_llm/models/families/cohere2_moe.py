"""Command A with experts, whose sum may be averaged with a shared expert."""

from dataclasses import replace
from functools import partial
from typing import Any

from ..blocks.mlp import mlp_or_moe
from ..builder import Builder, Pending, Rows
from . import cohere2


def _feed_forward(b: Builder, x: Rows, module: Any) -> Pending:
    if not module.first("experts"):
        return mlp_or_moe(b, x, module)
    selection, has_shared = module.gate.expert_selection_fn, module.num_shared_experts > 0
    combination = module.shared_expert_combination_strategy if has_shared else "sum"
    if selection not in ("softmax", "sigmoid") or combination not in ("sum", "average"):
        b.refuse(f"it chooses experts by {selection!r} and combines them by {combination!r}")
    routing = {"is_sigmoid": True} if selection == "sigmoid" else {"renormalize": True}
    return b.scaled(mlp_or_moe(b, x, module, **routing), 0.5 if combination == "average" else 1)


FAMILY = replace(
    cohere2.FAMILY,
    known_as="Command A+",
    layer=partial(cohere2.layer, feed_forward=_feed_forward),
)
