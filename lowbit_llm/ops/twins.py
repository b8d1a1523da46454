"""Each op in plain torch, for one sequence.

Kernels are tested against these, and a device without kernels runs them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import singledispatch
from typing import Any

import torch
import torch.nn.functional as F

from ..formats import PackedWeight, reference
from ..kernels import packed_pages
from ..kernels.experts import padded_rows
from ..kernels.structs import Activation, NormKind, Pairing
from ..state.layout import DeltaState, KVPlace, RecurrentPlace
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
    # Whether attention in integers rounds its softmax to int8. AMX keeps 16 bits.
    rounds_weights: bool = True

    def _view(self, heads: Slice) -> torch.Tensor:
        """[tokens, runs, heads in a run, size]"""
        rows = self.buffers[heads.buffer]
        shape = len(rows), heads.count // heads.run, heads.run, heads.size
        strides = rows.stride(0), heads.stride, heads.size, 1
        return rows.as_strided(shape, strides, int(rows.storage_offset()) + heads.offset)

    def heads(self, heads: Slice) -> torch.Tensor:
        """A copy, [tokens, heads, size]."""
        return self._view(heads).clone(memory_format=torch.contiguous_format).flatten(1, 2)

    def rows(self, columns: Slice) -> torch.Tensor:
        return self.heads(columns).flatten(1)

    def write(self, heads: Slice, values: torch.Tensor, accumulate: bool = False) -> None:
        view = self._view(heads)
        view.copy_(values.reshape(view.shape) + view if accumulate else values.reshape(view.shape))

    # An executor replaces the following with its device's multiply, and a sequence's real stores.

    def linear(self, weight: PackedWeight, inputs: torch.Tensor) -> torch.Tensor:
        return reference.linear(weight, inputs)

    def look_up(self, table: PackedWeight, ids: torch.Tensor) -> torch.Tensor:
        return reference.decode(table)[ids]

    def angles(self, table: int) -> torch.Tensor:
        return torch.cat([each.chunk(2, dim=1)[0] for each in self.rotary[table]], dim=1)

    def cache(self, place: KVPlace, *fields: torch.Tensor) -> None:
        """Appends keys and any values, [tokens, heads, size]."""
        for index, new in enumerate(fields):
            new = place.shape.as_stored(new, index)
            self.stores[place, index] = torch.cat((self.stores.get((place, index), new[:0]), new))

    def cached(self, place: KVPlace, field: int) -> torch.Tensor:
        return self.stores[place, field]  # type: ignore[no-any-return]

    def tentative(self) -> int:
        """The last tokens, which go into a recurrent store's log instead of its state."""
        return 0

    def recurrent(self, place: RecurrentPlace) -> tuple[torch.Tensor, torch.Tensor]:
        """The packed state, and the log that is still to be applied to it."""
        empty = torch.zeros(place.spec.state_floats), torch.zeros(0, place.spec.log_floats)
        return self.stores.get(place, empty)  # type: ignore[no-any-return]

    def remember(self, place: RecurrentPlace, state: torch.Tensor, log: torch.Tensor) -> None:
        self.stores[place] = state, log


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


def _projected(step: TwinStep, inputs: torch.Tensor, *weights: Linear) -> torch.Tensor:
    outputs = []
    for linear in weights:
        assert linear.weight is not None
        output = step.linear(linear.weight, inputs)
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
    assert op.table.weight is not None and step.token_ids is not None
    rows = step.look_up(op.table.weight, step.token_ids)
    step.write(op.destination, rows if op.scale is None else rows * op.scale)


@run_twin.register
def _project(op: ops.Project, step: TwinStep) -> None:
    inputs = _normalized(step.rows(op.source), op.norm)
    step.write(op.destination, _projected(step, inputs, *op.weights), op.accumulate)


@run_twin.register
def _project_heads(op: ops.ProjectHeads, step: TwinStep) -> None:
    weight, bias, size, outputs = op.weight.weight, op.weight.bias, op.destination.size, []
    assert weight is not None
    for head, inputs in enumerate(step.heads(op.source).unbind(1)):
        output = step.linear(weight.part(head * op.head_stride, size), inputs)
        outputs.append(output if bias is None else output + bias[head * op.head_stride :][:size])
    step.write(op.destination, torch.stack(outputs, dim=1))


@run_twin.register
def _float_project(op: ops.FloatProject, step: TwinStep) -> None:
    step.write(op.destination, F.linear(step.rows(op.source), op.weight, op.bias))


@run_twin.register
def _gated_mlp(op: ops.GatedMlp, step: TwinStep) -> None:
    wide = _projected(step, _normalized(step.rows(op.source), op.norm), *op.gate_up)
    gate, up = wide.chunk(2, dim=1)
    gated = _gated(gate, up, op.activation)
    step.write(op.destination, _projected(step, gated, op.down), op.accumulate)


@run_twin.register
def _normalize(op: ops.Normalize, step: TwinStep) -> None:
    step.write(op.destination, _normalized(step.heads(op.source), op.norm), op.accumulate)


@run_twin.register
def _combine(op: ops.Combine, step: TwinStep) -> None:
    before = step.heads(op.destination)
    values = step.heads(op.source) if op.source else before.new_ones(())
    if op.gate:
        values = _gated(step.heads(op.gate) * op.gate_scale, values, op.activation)
    values = values * op.scale * (1 if op.factor is None else op.factor)
    values = torch.broadcast_tensors(values, before)[0].sum_to_size(before.shape)
    step.write(op.destination, values, op.accumulate)


@run_twin.register
def _angles(op: ops.Angles, step: TwinStep) -> None:
    step.write(op.destination, step.angles(op.rotary_table))


def _rotated(heads: torch.Tensor, angles: torch.Tensor, pairing: Pairing) -> torch.Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    size = angles.shape[1]
    halves = slice(size // 2), slice(size // 2, size)
    adjacent = slice(0, size, 2), slice(1, size, 2)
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


@run_twin.register
def _write_kv(op: ops.WriteKV, step: TwinStep) -> None:
    for heads, norm in ((op.queries, op.query_norm), (op.keys, op.key_norm)):
        if heads is not None:
            values = _normalized(step.heads(heads), norm)
            if op.rotary_table >= 0:
                values = _rotated(values, step.angles(op.rotary_table), op.pairing)
            step.write(heads, values)
    step.cache(op.attention.store, step.heads(op.keys), step.heads(op.values))


@run_twin.register
def _choose_keys(op: ops.ChooseKeys, step: TwinStep) -> None:
    step.cache(op.store, step.heads(op.keys))
    keys, queries, count = (
        step.cached(op.store, 0)[:, 0],
        step.heads(op.queries),
        op.destination.size,
    )
    scores = (queries @ keys[op.run - 1 :: op.run].T).relu()
    scores = (scores * (step.rows(op.head_weights)[..., None] if op.head_weights else 1)).sum(1)
    lengths = torch.arange(len(keys) - len(queries) + 1, len(keys) + 1, device=keys.device)[:, None]
    is_whole = torch.arange(scores.shape[1], device=keys.device) < lengths // op.run
    best = scores.masked_fill(~is_whole, -torch.inf).argsort(descending=True, stable=True)[
        :, :count
    ]
    numbers = torch.where(best < lengths // op.run, best.float(), torch.inf).sort().values
    step.write(op.destination, F.pad(numbers, (0, count - numbers.shape[1]), value=torch.inf))


def _visible(op: ops.Attend, step: TwinStep, tokens: int, keys: torch.Tensor) -> torch.Tensor:
    """bool [tokens, length], for `keys` that count from 0 to the length."""
    own, ahead = keys[-tokens:, None], torch.as_tensor(step.ahead, device=keys.device).view(-1, 1)
    is_seen = keys <= own + ahead
    if window := op.attention.window:
        is_seen &= keys >= (own // window * window if op.attention.is_chunked else own + 1 - window)
    if op.attention.sees_whole_span:
        is_seen[:, -tokens:] |= (own >= own.T) & (own <= (own + ahead).T)
    if op.chosen:
        runs, chosen = keys // op.chosen_run, step.rows(op.chosen).clamp(max=len(keys)).long()
        is_chosen = is_seen.new_zeros(tokens, len(keys) + 1).scatter_(1, chosen, True)[:, runs]
        is_seen &= is_chosen | (runs == (own + 1) // op.chosen_run)
    return is_seen


@run_twin.register
def _attend(op: ops.Attend, step: TwinStep) -> None:
    attention, queries = op.attention, step.heads(op.queries)
    keys, values = (step.cached(attention.store, field) for field in (0, 1))
    if op.value_queries:
        queries = torch.cat((queries, step.heads(op.value_queries)), dim=-1)
        keys, values = torch.cat((keys, values), dim=-1), keys
    queries, bits = queries.unflatten(1, (attention.kv_heads, -1)), attention.packed_bits
    queries = packed_pages.rounded_queries(queries) if bits else queries
    scores = torch.einsum("qhgd,khd->hgqk", queries, keys) * attention.scale
    if attention.soft_cap:
        scores = torch.tanh(scores / attention.soft_cap) * attention.soft_cap
    is_seen = _visible(op, step, len(queries), torch.arange(len(keys), device=keys.device))
    scores = scores.masked_fill(~is_seen, -torch.inf)
    if op.sinks is not None:
        sinks = op.sinks.view(attention.kv_heads, -1, 1, 1).expand(-1, -1, len(queries), 1)
        scores = torch.cat((scores, sinks), dim=-1)
    weights = scores.softmax(-1)[..., : len(keys)]
    if bits:
        sums = packed_pages.weighted_sum(
            weights, values.transpose(0, 1)[:, None], bits, step.rounds_weights
        )
        step.write(op.destination, sums.permute(2, 0, 1, 3))
    else:
        step.write(op.destination, torch.einsum("hgqk,khd->qhgd", weights, values))


@run_twin.register
def _conv(op: ops.Conv, step: TwinStep) -> None:
    new, reach = torch.cat([step.rows(each) for each in op.sources], 1), (op.taps - 1) * op.dilation
    state, log = step.recurrent(op.store)
    inputs = torch.cat((state.view(reach, new.shape[1]), log, new))[-reach - len(new) :]
    taps = (
        inputs[tap * op.dilation :][: len(new)] * op.weight[:, 0, tap] for tap in range(op.taps)
    )
    output = sum(taps, new.new_zeros(()) if op.bias is None else op.bias)
    step.write(op.destination, ACTIVATIONS[op.activation](output))
    firm = len(new) - step.tentative()
    step.remember(op.store, inputs[firm : firm + reach].flatten(), new[firm:])


def _recur(
    op: ops.DeltaRule | ops.Scan,
    step: TwinStep,
    queries: torch.Tensor,
    keys: torch.Tensor,
    time_steps: torch.Tensor,
    rates: torch.Tensor,
) -> torch.Tensor:
    """Each token adds `rates` of its values, less what the delta rule's state predicts of them."""
    spec = DeltaState(op.values.count, op.keys.size, op.values.size)
    state = kept = spec.unpack(*step.recurrent(op.store))
    queries, keys = (
        each.repeat_interleave(spec.heads // op.keys.count, 1) for each in (queries, keys)
    )
    decays, firm = torch.exp(-op.log_rate.exp() * time_steps), len(keys) - step.tentative()
    outputs, log = [], [keys.new_zeros(0, spec.log_floats)]
    inputs = queries, keys, step.heads(op.values), rates[..., None], decays[..., None]
    for index, (query, key, value, rate, decay) in enumerate(zip(*inputs, strict=True)):
        state = state * decay[..., None]
        predicted = (key[..., None] * state).sum(1) if isinstance(op, ops.DeltaRule) else 0
        correction = rate * (value - predicted)
        state = state + key[..., None] * correction[:, None]
        outputs.append((query[..., None] * state).sum(1))
        if index < firm:
            kept = state
        else:
            log.append(torch.cat((key, correction, decay), dim=1).view(1, -1))
    step.remember(op.store, spec.pack(kept), torch.cat(log))
    return torch.stack(outputs)


@run_twin.register
def _delta_rule(op: ops.DeltaRule, step: TwinStep) -> None:
    def unit_length(heads: Slice) -> torch.Tensor:
        values = step.heads(heads)
        return values * torch.rsqrt(values.square().sum(-1, keepdim=True) + 1e-6)

    queries, keys = unit_length(op.queries) * op.keys.size**-0.5, unit_length(op.keys)
    steps = F.softplus(step.rows(op.time_step) + op.time_step_bias)
    step.write(op.destination, _recur(op, step, queries, keys, steps, step.rows(op.beta).sigmoid()))


@run_twin.register
def _scan(op: ops.Scan, step: TwinStep) -> None:
    steps = F.softplus(step.rows(op.time_step) + op.time_step_bias)
    steps = steps.clamp(op.least_step, op.most_step)
    output = _recur(op, step, step.heads(op.queries), step.heads(op.keys), steps, steps)
    step.write(op.destination, output + op.skip[:, None] * step.heads(op.values))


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


def _by_expert(
    step: TwinStep, stack: Linear, expert: int, rows: int, inputs: torch.Tensor
) -> torch.Tensor:
    assert stack.weight is not None
    output = step.linear(stack.weight.part(expert * padded_rows(rows), rows), inputs)
    return output if stack.bias is None else output + stack.bias[expert]


def _slot_outputs(
    op: ops.RoutedExperts | ops.ExpertSlots, step: TwinStep
) -> Iterator[tuple[torch.Tensor, ...]]:
    """For each chosen expert: its slots' tokens and ranks, their outputs, and their shares."""
    experts, inputs = op.experts, step.rows(op.source)
    shares, chosen = step.rows(op.routing).chunk(2, dim=1)
    for expert in (each for each in chosen.long().unique().tolist() if each >= 0):
        tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
        share = shares[tokens, ranks, None]
        given = inputs[tokens] * share if experts.scales_input else inputs[tokens]
        wide = _by_expert(step, experts.gate_up, expert, experts.wide_rows, given)
        gate, up = wide.chunk(2, dim=1) if experts.has_up else (wide, wide.new_ones(()))
        gated = _gated(gate, up, experts.activation)
        own = _by_expert(step, experts.down, expert, experts.hidden_size, gated)
        yield tokens, ranks, own, share


@run_twin.register
def _routed_experts(op: ops.RoutedExperts, step: TwinStep) -> None:
    output = torch.zeros_like(step.rows(op.source))
    for tokens, _, own, share in _slot_outputs(op, step):
        output[tokens] += own if op.experts.scales_input else own * share
    step.write(op.destination, output, op.accumulate)


@run_twin.register
def _expert_slots(op: ops.ExpertSlots, step: TwinStep) -> None:
    outputs = step.heads(op.destination)
    for tokens, ranks, own, _ in _slot_outputs(op, step):
        outputs[tokens, ranks] = own
    step.write(op.destination, outputs)


@run_twin.register
def _select(op: ops.Select, step: TwinStep) -> None:
    step.buffers = {index: rows[len(rows) - step.keep :] for index, rows in step.buffers.items()}
    step.rotary = [(cos[-step.keep :], sin[-step.keep :]) for cos, sin in step.rotary]
