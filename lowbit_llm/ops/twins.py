"""Each op in plain torch, for one sequence. The executors are tested against these."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import singledispatch
from typing import Any

import torch
import torch.nn.functional as F

from ..formats import reference
from ..kernels.experts import padded_rows
from ..kernels.structs import Activation
from . import definitions as ops


@dataclass
class TwinStep:
    buffers: dict[int, torch.Tensor]  # [tokens, width]
    token_ids: torch.Tensor | None = None
    rotary: Sequence[tuple[torch.Tensor, torch.Tensor]] = ()  # cos and sin, [tokens, size]
    keep: int = 1
    stores: dict[Any, Any] = field(default_factory=dict)  # by place. Pass it on to the next step.

    @staticmethod
    def _columns(heads: ops.Slice) -> torch.Tensor:
        return torch.tensor(heads.starts)[:, None] + torch.arange(heads.size)

    def heads(self, heads: ops.Slice) -> torch.Tensor:
        """[tokens, heads, size]"""
        return self.buffers[heads.buffer][:, self._columns(heads)]

    def rows(self, columns: ops.Slice) -> torch.Tensor:
        return self.heads(columns).flatten(1)

    def write(self, heads: ops.Slice, values: torch.Tensor, accumulate: bool = False) -> None:
        values = values.flatten(1) + self.rows(heads) if accumulate else values.flatten(1)
        self.buffers[heads.buffer][:, self._columns(heads).flatten()] = values


def _normalized(values: torch.Tensor, norm: ops.Norm | None) -> torch.Tensor:
    if norm is None:
        return values
    return F.rms_norm(values, norm.weight.shape, norm.weight + norm.weight_offset, norm.epsilon)


def _projected(inputs: torch.Tensor, *weights: ops.Linear) -> torch.Tensor:
    outputs = []
    for linear in weights:
        assert linear.weight is not None
        output = reference.linear(linear.weight, inputs)
        output = output if linear.bias is None else output + linear.bias
        outputs.append(
            output + inputs @ linear.lora[0].T @ linear.lora[1].T if linear.lora else output
        )
    return torch.cat(outputs, dim=1)


def _gated(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    if activation == Activation.CLAMPED_SWISH:
        gate = gate.clamp(max=7)
        return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)
    return (
        F.silu(gate) if activation == Activation.SILU else F.gelu(gate, approximate="tanh")
    ) * up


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
def _float_project(op: ops.FloatProject, step: TwinStep) -> None:
    step.write(op.destination, F.linear(step.rows(op.source), op.weight))


@run_twin.register
def _gated_mlp(op: ops.GatedMlp, step: TwinStep) -> None:
    gate_up = _projected(_normalized(step.rows(op.source), op.norm), *op.gate_up)
    step.write(op.destination, _projected(_gated(gate_up, op.activation), op.down), op.accumulate)


@run_twin.register
def _normalize(op: ops.Normalize, step: TwinStep) -> None:
    values = _normalized(step.heads(op.source), op.norm)
    values = values * F.silu(step.heads(op.gate)) if op.gate else values
    step.write(op.destination, values, op.accumulate)


@run_twin.register
def _add_gated(op: ops.AddGated, step: TwinStep) -> None:
    step.write(op.destination, step.rows(op.source) * step.rows(op.gate).sigmoid(), True)


def _rotated(heads: torch.Tensor, op: ops.WriteKV, step: TwinStep) -> torch.Tensor:
    if op.rotary_table < 0:
        return heads
    half = step.rotary[op.rotary_table][0].shape[1] // 2
    cos, sin = (table[:, None, :half] for table in step.rotary[op.rotary_table])
    first = torch.arange(half) * (2 if op.rotary_interleaved else 1)
    second = first + (1 if op.rotary_interleaved else half)
    turned = heads.clone()
    turned[..., first] = heads[..., first] * cos - heads[..., second] * sin
    turned[..., second] = heads[..., second] * cos + heads[..., first] * sin
    return turned


def _as_cached(heads: torch.Tensor, int8: bool) -> torch.Tensor:
    if not int8:
        return heads.half().float()
    scale = heads.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return (heads / scale).round() * scale


@run_twin.register
def _write_kv(op: ops.WriteKV, step: TwinStep) -> None:
    for heads, norm in ((op.queries, op.query_norm), (op.keys, op.key_norm)):
        step.write(heads, _rotated(_normalized(step.heads(heads), norm), op, step))
    store = op.attention.store
    new = _as_cached(torch.stack([step.heads(op.keys), step.heads(op.values)]), store.int8)
    step.stores[store] = torch.cat((step.stores.get(store, new[:, :0]), new), dim=1)


@run_twin.register
def _attend(op: ops.Attend, step: TwinStep) -> None:
    attention, queries = op.attention, step.heads(op.queries)
    group = attention.heads // attention.kv_heads
    keys, values = step.stores[attention.store].repeat_interleave(group, dim=2)
    scores = torch.einsum("qhd,khd->hqk", queries, keys) * attention.scale
    if attention.soft_cap:
        scores = torch.tanh(scores / attention.soft_cap) * attention.soft_cap
    distance = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
    is_hidden = (distance < 0) | (distance >= (attention.window or len(keys)))
    weights = scores.masked_fill(is_hidden, -torch.inf).softmax(-1)
    output = torch.einsum("hqk,khd->qhd", weights, values)
    step.write(op.destination, output * step.heads(op.gate).sigmoid() if op.gate else output)


@run_twin.register
def _conv(op: ops.Conv, step: TwinStep) -> None:
    new = torch.cat([step.rows(source) for source in op.sources], dim=1).T
    inputs = torch.cat((step.stores.get(op.store, torch.zeros(len(new), op.taps)), new), dim=1)
    step.stores[op.store] = inputs[:, -op.taps :]
    step.write(op.destination, F.silu(F.conv1d(inputs[:, 1:], op.weight, groups=len(new))).T)


@run_twin.register
def _delta_rule(op: ops.DeltaRule, step: TwinStep) -> None:
    def unit_length(heads: ops.Slice) -> torch.Tensor:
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
def _route(op: ops.Route, step: TwinStep) -> None:
    shares, chosen = step.rows(op.scores).softmax(-1).topk(op.routing.size // 2)
    shares = shares / shares.sum(-1, keepdim=True) if op.renormalize else shares
    step.write(op.routing, torch.cat((shares, chosen.float()), dim=1))


def _by_expert(stack: ops.Linear, expert: int, rows: int, inputs: torch.Tensor) -> torch.Tensor:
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
        gate_up = _by_expert(experts.gate_up, expert, 2 * experts.down.columns, inputs[tokens])
        gated = _gated(gate_up, experts.activation)
        own = _by_expert(experts.down, expert, experts.hidden_size, gated)
        output[tokens] += own * shares[tokens, ranks, None]
    step.write(op.destination, output, op.accumulate)


@run_twin.register
def _select(op: ops.Select, step: TwinStep) -> None:
    step.buffers = {index: rows[len(rows) - step.keep :] for index, rows in step.buffers.items()}
