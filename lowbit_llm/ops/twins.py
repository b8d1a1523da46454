"""Each op in plain torch, for one sequence. The executors are tested against these."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import singledispatch
from typing import Any

import torch
import torch.nn.functional as F

from ..formats import reference
from ..kernels.experts import padded_rows
from ..kernels.structs import Activation, NormKind, Pairing
from . import definitions as ops
from .operands import Linear, Norm, Slice


@dataclass
class TwinStep:
    buffers: dict[int, torch.Tensor]  # [tokens, width]
    token_ids: torch.Tensor | None = None
    rotary: Sequence[tuple[torch.Tensor, torch.Tensor]] = ()  # cos and sin, [tokens, size]
    keep: int = 1
    stores: dict[Any, Any] = field(default_factory=dict)  # by place. Pass it on to the next step.
    ahead: torch.Tensor | int = 0  # the later tokens that each token sees

    @staticmethod
    def _columns(heads: Slice) -> torch.Tensor:
        return torch.tensor(heads.starts)[:, None] + torch.arange(heads.size)

    def heads(self, heads: Slice) -> torch.Tensor:
        """[tokens, heads, size]"""
        return self.buffers[heads.buffer][:, self._columns(heads)]

    def rows(self, columns: Slice) -> torch.Tensor:
        return self.heads(columns).flatten(1)

    def write(self, heads: Slice, values: torch.Tensor, accumulate: bool = False) -> None:
        values = values.flatten(1) + self.rows(heads) if accumulate else values.flatten(1)
        self.buffers[heads.buffer][:, self._columns(heads).flatten()] = values


def _normalized(values: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    """Of [tokens, size] or [tokens, heads, size]."""
    if norm is None:
        return values
    size = values.shape[-1]
    values = values - values.mean(-1, keepdim=True) if norm.kind == NormKind.LAYER else values
    values = F.rms_norm(values, (size,), eps=norm.epsilon)
    if norm.weight is not None:
        values = values * (norm.weight.view(-1, size) + norm.weight_offset)
    return values if norm.bias is None else values + norm.bias.view(-1, size)


def _projected(inputs: torch.Tensor, *weights: Linear) -> torch.Tensor:
    outputs = []
    for linear in weights:
        assert linear.weight is not None
        output = reference.linear(linear.weight, inputs)
        output = output if linear.bias is None else output + linear.bias
        outputs.append(
            output + inputs @ linear.lora[0].T @ linear.lora[1].T if linear.lora else output
        )
    return torch.cat(outputs, dim=1)


ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    Activation.SILU: F.silu,
    Activation.GELU_TANH: lambda x: F.gelu(x, approximate="tanh"),
    Activation.CLAMPED_SWISH: lambda x: x.clamp(max=7) * torch.sigmoid(1.702 * x.clamp(max=7)),
    Activation.IDENTITY: lambda x: x,
    Activation.GELU: F.gelu,
    Activation.RELU: F.relu,
    Activation.RELU_SQUARED: lambda x: x.relu().square(),
    Activation.SIGMOID: torch.sigmoid,
    Activation.SOFTPLUS: F.softplus,
    Activation.TANH: torch.tanh,
    Activation.CLAMP: lambda x: x.clamp(-1, 1),
    Activation.SIGMOID_OF_ROOT: lambda x: torch.sigmoid(x.abs().clamp(min=1e-6).sqrt() * x.sign()),
}


def _gated(gate: torch.Tensor, up: torch.Tensor, activation: Activation) -> torch.Tensor:
    up = up.clamp(-7, 7) + 1 if activation == Activation.CLAMPED_SWISH else up
    return ACTIVATIONS[activation](gate) * up


@singledispatch
def run_twin(op: ops.Op, step: TwinStep) -> None:
    raise NotImplementedError(f"{type(op).__name__} has no twin")


@run_twin.register
def _embed(op: ops.Embed, step: TwinStep) -> None:
    assert op.table.weight is not None
    rows = reference.decode(op.table.weight)[step.token_ids]
    step.write(op.destination, rows if op.scale is None else rows * op.scale)


@run_twin.register
def _project(op: ops.Project, step: TwinStep) -> None:
    inputs = _normalized(step.rows(op.source), op.norm)
    step.write(op.destination, _projected(inputs, *op.weights), op.accumulate)


@run_twin.register
def _project_heads(op: ops.ProjectHeads, step: TwinStep) -> None:
    heads = enumerate(step.heads(op.source).unbind(1))
    outputs = [
        _projected(inputs, op.weight)[:, head * op.head_stride :][:, : op.destination.size]
        for head, inputs in heads
    ]
    step.write(op.destination, torch.stack(outputs, dim=1))


@run_twin.register
def _float_project(op: ops.FloatProject, step: TwinStep) -> None:
    step.write(op.destination, F.linear(step.rows(op.source), op.weight, op.bias))


@run_twin.register
def _gated_mlp(op: ops.GatedMlp, step: TwinStep) -> None:
    gate, up = _projected(_normalized(step.rows(op.source), op.norm), *op.gate_up).chunk(2, dim=1)
    step.write(op.destination, _projected(_gated(gate, up, op.activation), op.down), op.accumulate)


@run_twin.register
def _normalize(op: ops.Normalize, step: TwinStep) -> None:
    step.write(op.destination, _normalized(step.heads(op.source), op.norm), op.accumulate)


@run_twin.register
def _combine(op: ops.Combine, step: TwinStep) -> None:
    values = step.heads(op.source) if op.source else torch.ones(())
    if op.gate:
        values = _gated(step.heads(op.gate) * op.gate_scale, values, op.activation)
    values = values * op.scale * (1 if op.factor is None else op.factor)
    before = step.heads(op.destination)
    values = torch.broadcast_tensors(values, before)[0].sum_to_size(before.shape)
    step.write(op.destination, values, op.accumulate)


def _angles_of(table: int, step: TwinStep) -> torch.Tensor:
    return torch.cat([each.chunk(2, dim=1)[0] for each in step.rotary[table]], dim=1)


@run_twin.register
def _angles(op: ops.Angles, step: TwinStep) -> None:
    step.write(op.destination, _angles_of(op.rotary_table, step))


def _rotated(heads: torch.Tensor, angles: torch.Tensor, pairing: Pairing) -> torch.Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    columns = torch.arange(angles.shape[1])
    halves, adjacent = columns.chunk(2), (columns[::2], columns[1::2])
    first, second = (
        heads[..., each] for each in (halves if pairing == Pairing.HALVES else adjacent)
    )
    turned, places = heads.clone(), adjacent if pairing == Pairing.ADJACENT else halves
    turned[..., places[0]] = first * cos - second * sin
    turned[..., places[1]] = second * cos + first * sin
    return turned


@run_twin.register
def _rotate(op: ops.Rotate, step: TwinStep) -> None:
    heads = _normalized(step.heads(op.heads), op.norm)
    step.write(op.heads, _rotated(heads, step.rows(op.angles), op.pairing))


def _as_cached(heads: torch.Tensor, int8: bool) -> torch.Tensor:
    if not int8:
        return heads.half().float()
    scale = heads.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return (heads / scale).round() * scale


def _append(step: TwinStep, place: object, new: torch.Tensor) -> torch.Tensor:
    step.stores[place] = everything = torch.cat((step.stores.get(place, new[:0]), new))
    return everything


@run_twin.register
def _write_kv(op: ops.WriteKV, step: TwinStep) -> None:
    for heads, norm in ((op.queries, op.query_norm), (op.keys, op.key_norm)):
        if heads is not None:
            values = _normalized(step.heads(heads), norm)
            if op.rotary_table >= 0:
                values = _rotated(values, _angles_of(op.rotary_table, step), op.pairing)
            step.write(heads, values)
    store = op.attention.store
    for name, heads in (("keys", op.keys), ("values", op.values)):
        _append(step, (store, name), _as_cached(step.heads(heads), store.int8))


@run_twin.register
def _choose_keys(op: ops.ChooseKeys, step: TwinStep) -> None:
    keys = _append(step, op.store, _as_cached(step.rows(op.keys), int8=False))
    scores = (step.heads(op.queries) @ keys[op.run - 1 :: op.run].T).relu()
    scores = (scores * (step.rows(op.head_weights)[..., None] if op.head_weights else 1)).sum(1)
    chosen = torch.full((len(scores), op.destination.size), torch.inf)
    for token, length in enumerate(range(len(keys) - len(scores) + 1, len(keys) + 1)):
        order = scores[token, : length // op.run].argsort(descending=True, stable=True)
        best = order[: op.destination.size].sort().values
        chosen[token, : len(best)] = best
    step.write(op.destination, chosen)


def _visible(op: ops.Attend, step: TwinStep, tokens: int, length: int) -> torch.Tensor:
    """bool [tokens, length]"""
    own, keys = torch.arange(length - tokens, length)[:, None], torch.arange(length)
    is_seen = keys <= own + torch.as_tensor(step.ahead).view(-1, 1)
    if window := op.attention.window:
        is_seen &= keys >= (own // window * window if op.attention.is_chunked else own + 1 - window)
    if op.attention.sees_whole_span:
        seen_until = (own + torch.as_tensor(step.ahead).view(-1, 1)).T
        is_seen[:, -tokens:] |= (own >= own.T) & (own <= seen_until)
    if op.chosen:
        runs = keys // op.chosen_run
        is_chosen = (runs == step.rows(op.chosen)[..., None]).any(1)
        is_seen &= is_chosen | (runs == (own + 1) // op.chosen_run)
    return is_seen


@run_twin.register
def _attend(op: ops.Attend, step: TwinStep) -> None:
    attention, queries = op.attention, step.heads(op.queries)
    keys, values = (
        step.stores[attention.store, name].repeat_interleave(
            attention.heads // attention.kv_heads, 1
        )
        for name in ("keys", "values")
    )
    if op.value_queries:
        queries = torch.cat((queries, step.heads(op.value_queries)), dim=-1)
        keys, values = torch.cat((keys, values), dim=-1), keys
    scores = torch.einsum("qhd,khd->hqk", queries, keys) * attention.scale
    if attention.soft_cap:
        scores = torch.tanh(scores / attention.soft_cap) * attention.soft_cap
    scores = scores.masked_fill(~_visible(op, step, len(queries), len(keys)), -torch.inf)
    if op.sinks is not None:
        scores = torch.cat((scores, op.sinks[:, None, None].expand(-1, len(queries), 1)), dim=-1)
    weights = scores.softmax(-1)[..., : len(keys)]
    step.write(op.destination, torch.einsum("hqk,khd->qhd", weights, values))


@run_twin.register
def _conv(op: ops.Conv, step: TwinStep) -> None:
    new = torch.cat([step.rows(source) for source in op.sources], dim=1)
    inputs = F.pad(_append(step, op.store, new).T, ((op.taps - 1) * op.dilation, 0))
    output = F.conv1d(inputs, op.weight, op.bias, dilation=op.dilation, groups=len(inputs))
    step.write(op.destination, ACTIVATIONS[op.activation](output.T[-len(new) :]))


@run_twin.register
def _delta_rule(op: ops.DeltaRule, step: TwinStep) -> None:
    def unit_length(heads: Slice) -> torch.Tensor:
        values = step.heads(heads).repeat_interleave(op.values.count // heads.count, dim=1)
        return values * torch.rsqrt(values.square().sum(-1, keepdim=True) + 1e-6)

    queries, keys = unit_length(op.queries) * op.keys.size**-0.5, unit_length(op.keys)
    decays = torch.exp(-op.log_rate.exp() * F.softplus(step.rows(op.time_step) + op.time_step_bias))
    state = step.stores.get(op.store, torch.zeros(op.values.count, op.keys.size, op.values.size))
    outputs = []
    inputs = queries, keys, step.heads(op.values), step.heads(op.beta).sigmoid(), decays
    for query, key, value, beta, decay in zip(*inputs, strict=True):
        state = state * decay[:, None, None]
        correction = beta * (value - torch.einsum("hk,hkv->hv", key, state))
        state = state + key[..., None] * correction[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", query, state))
    step.stores[op.store] = state
    step.write(op.destination, torch.stack(outputs))


@run_twin.register
def _scan(op: ops.Scan, step: TwinStep) -> None:
    run = op.values.count // op.keys.count
    queries, keys = (step.heads(each).repeat_interleave(run, 1) for each in (op.queries, op.keys))
    steps = F.softplus(step.rows(op.time_step) + op.time_step_bias).clamp(
        op.least_step, op.most_step
    )
    state = step.stores.get(op.store, torch.zeros(op.values.count, op.keys.size, op.values.size))
    outputs = []
    for query, key, value, time in zip(queries, keys, step.heads(op.values), steps, strict=True):
        decay = torch.exp(-op.log_rate.exp() * time)
        state = state * decay[:, None, None] + key[..., None] * (time[:, None] * value)[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", query, state) + op.skip[:, None] * value)
    step.stores[op.store] = state
    step.write(op.destination, torch.stack(outputs))


@run_twin.register
def _route(op: ops.Route, step: TwinStep) -> None:
    scores = step.rows(op.scores).sigmoid() if op.is_sigmoid else step.rows(op.scores).softmax(-1)
    keys = (scores if op.bias is None else scores + op.bias).unflatten(1, (op.groups, -1))
    groups = keys.sort(descending=True).values[..., : op.best_of_group].sum(-1)
    is_left_out = groups.argsort(descending=True).argsort() >= op.chosen_groups
    keys = keys.masked_fill(is_left_out[..., None], -torch.inf).flatten(1)
    chosen = keys.topk(op.routing.size // 2).indices
    shares = scores.gather(1, chosen)
    shares = shares / (shares.sum(-1, keepdim=True) + op.epsilon) if op.renormalize else shares
    shares = shares * op.scale * (1 if op.expert_scales is None else op.expert_scales[chosen])
    step.write(op.routing, torch.cat((shares, chosen.float()), dim=1))


def _by_expert(stack: Linear, expert: int, rows: int, inputs: torch.Tensor) -> torch.Tensor:
    assert stack.weight is not None
    output = reference.linear(stack.weight.part(expert * padded_rows(rows), rows), inputs)
    return output if stack.bias is None else output + stack.bias[expert]


@run_twin.register
def _routed_experts(op: ops.RoutedExperts, step: TwinStep) -> None:
    experts, inputs = op.experts, step.rows(op.source)
    shares, chosen = step.rows(op.routing).chunk(2, dim=1)
    output = torch.zeros_like(inputs)
    for expert in chosen.long().unique().tolist():
        tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
        share = shares[tokens, ranks, None]
        given = inputs[tokens] * share if experts.scales_input else inputs[tokens]
        wide = _by_expert(experts.gate_up, expert, experts.wide_rows, given)
        gate, up = wide.chunk(2, dim=1) if experts.has_up else (wide, torch.ones(()))
        gated = _gated(gate, up, experts.activation)
        own = _by_expert(experts.down, expert, experts.hidden_size, gated)
        output[tokens] += own if experts.scales_input else own * share
    step.write(op.destination, output, op.accumulate)


@run_twin.register
def _select(op: ops.Select, step: TwinStep) -> None:
    step.buffers = {index: rows[len(rows) - step.keep :] for index, rows in step.buffers.items()}
    step.rotary = [(cos[-step.keep :], sin[-step.keep :]) for cos, sin in step.rotary]
