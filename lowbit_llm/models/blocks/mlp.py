"""MLPs and mixtures of experts."""

from typing import Any

from ...kernels.structs import Activation
from ...nn.experts import native_gating
from ...nn.stacks import DOWN, PackedStacks, stack_names, stack_shape
from ...ops import definitions as ops
from ...ops.operands import Experts, Linear, Slice
from ..builder import Builder, Pending, Rows, is_packed


def gated_mlp(b: Builder, x: Rows, gate_up: list[Any], down: Any, function: Any) -> Pending:
    """Gate and up may be one projection."""
    source, norm = b.source_of(x)
    facts = tuple(map(b.linear, gate_up)), b.linear(down), b.activation(function)
    return b.pending(down.out_features, lambda *to: ops.GatedMlp(source, norm, *facts, *to))


def plain_mlp(b: Builder, x: Rows, up: Any, down: Any, function: Any) -> Pending:
    wide = b.rows(b.project(x, up))
    b.combine(None, wide, activation=b.activation(function)).write(wide, False)
    return b.project(wide, down)


def mlp(b: Builder, x: Rows, module: Any) -> Pending:
    """For one whose projections have the usual names, with a gate or without."""
    function = module.first("activation_fn", "act") or module.act_fn
    if merged := module.first("gate_up_proj"):
        return gated_mlp(b, x, [merged], module.down_proj, function)
    if gate := module.first("gate_proj"):
        return gated_mlp(b, x, [gate, module.up_proj], module.down_proj, function)
    up = module.first("fc1", "c_fc", "dense_h_to_4h") or module.up_proj
    down = module.first("fc2", "c_proj", "dense_4h_to_h") or module.down_proj
    return plain_mlp(b, x, up, down, function)


def router_scores(b: Builder, x: Slice, router: Any) -> Slice:
    """`router` has the weight. That is in float, unless a checkpoint has it packed."""
    b.routers.append(router.target)
    if is_packed(router):
        return b.rows(b.project(x, router))
    scores = b.new_rows(len(router.weight))
    b.float_project(x, router, scores)
    return scores


def _experts(b: Builder, module: Any, per_token: int, scales_input: bool) -> Experts:
    stacks, names = module.target, stack_names(module.target)
    if len(names) != 2:
        raise ValueError(f"its {module.path} have a form that the kernels lack")
    count, hidden_size, _ = stack_shape(stacks, DOWN)
    linears = [Linear(name, *stack_shape(stacks, name)[1:], None) for name in names]
    gating, is_offloaded = (Activation.SILU, True), False
    try:
        if not isinstance(stacks, PackedStacks):
            raise ValueError(f"its {module.path} are not low-bit")
        gating = native_gating(stacks)
        weights = stacks.packed_weights()
        on_cpu = all(each.is_cpu for each in stacks.parameters())
        is_offloaded = on_cpu and b.device is not None and b.device.type != "cpu"
        for weight in () if is_offloaded else weights.values():
            b.packed(module.path, weight)
        linears = [
            Linear(name, each.rows, each.columns, each, stacks.native_bias(name))
            for name, each in weights.items()
        ]
    except ValueError as error:
        b.refuse(str(error))
    experts = Experts(linears[0], linears[1], count, per_token, hidden_size, *gating, scales_input)
    if is_offloaded:
        b.offloaded[experts] = stacks
    return experts


def routed_experts(
    b: Builder,
    x: Slice,
    scores: Slice,
    module: Any,
    per_token: int,
    scales_input: bool = False,
    **routing: Any,
) -> Pending:
    """`routing` holds the settings of a Route."""
    experts, chosen = _experts(b, module, per_token, scales_input), b.new_rows(2 * per_token)

    def write(destination: Slice, accumulate: bool) -> None:
        b.ops.append(ops.Route(scores, chosen, **routing))
        b.ops.append(ops.RoutedExperts(x, chosen, experts, destination, accumulate))

    return Pending(experts.hidden_size, write)


def routing_of(module: Any, router: Any) -> dict[str, Any]:
    """What the usual attributes of a mixture and its router say. A bias comes with sigmoids."""

    def setting(*names: str, default: Any = None) -> Any:
        found = (owner.first(*names) for owner in (router, module))
        return next((each for each in found if each is not None), default)

    bias = setting("e_score_correction_bias", "expert_bias")
    return {
        "per_token": setting("top_k"),
        "renormalize": bool(setting("norm_topk_prob", default=True)),
        "is_sigmoid": bias is not None,
        "bias": bias,
        "epsilon": 0.0 if bias is None else 1e-20,
        "groups": setting("num_group", default=1),
        "chosen_groups": setting("topk_group", default=1),
        "scale": setting(
            "routed_scaling_factor", "route_scale", "router_scaling_factor", default=1.0
        ),
    }


def mlp_or_moe(b: Builder, x: Rows, module: Any, **routing: Any) -> Pending:
    """A mixture with any shared expert, if there are experts. `routing` overrules the router."""
    if not module.first("experts"):
        return mlp(b, x, module)
    source, router = b.rows(x), module.first("router") or module.gate
    scores = router_scores(b, source, router.first("wg", "gate") or router)
    if (cap := router.first("router_logit_softcapping") or 0) > 0:
        capped = b.combine(None, scores, activation=Activation.TANH, gate_scale=1 / cap, scale=cap)
        capped.write(scores, False)
    routed = routed_experts(
        b, source, scores, module.experts, **routing_of(module, router) | routing
    )
    shared = module.first("shared_expert", "shared_experts", "shared_mlp")
    if not shared or not (shared.down_proj.in_features or shared.down_proj.bias is not None):
        return routed
    output = mlp(b, source, shared)
    if gate := module.first("shared_expert_gate"):
        opening = b.project_with_gates(source, [], [gate])
        output = b.combine(output, opening, activation=Activation.SIGMOID)
    return b.sum(routed, output)
