"""Layers with a running state: short convolutions, gated delta nets and Mamba 2."""

from typing import Any

from ...kernels.structs import Activation
from ...ops import definitions as ops
from ...ops.operands import Slice
from ...state.layout import ConvHistory, DeltaState, ScanState
from ..builder import Builder, Pending, Rows


def convolve(b: Builder, sources: list[Slice], conv: Any, function: Any = None) -> Slice:
    """A causal Conv1d of each channel by itself."""
    channels, dilation = sum(each.width for each in sources), conv.dilation[0]
    span = (conv.weight.shape[-1] - 1) * dilation + 1
    history, output = (
        b.layout.add_recurrent(b.index, ConvHistory(channels, span)),
        b.new_rows(channels),
    )
    activation = Activation.IDENTITY if function is None else b.activation(function)
    b.ops.append(
        ops.Conv(tuple(sources), conv.weight, history, output, conv.bias, activation, dilation)
    )
    return output


def short_conv(b: Builder, x: Rows, module: Any) -> Pending:
    """LFM's, which has a gate before it and one after it."""
    before, after, values = b.rows(b.project(x, module.in_proj)).split(*[b.hidden.size] * 3)
    b.modify(values, before)
    mixed = convolve(b, [values], module.conv)
    b.modify(mixed, after)
    return b.project(mixed, module.out_proj)


def _delta_net_inputs(b: Builder, x: Rows, module: Any) -> list[Slice]:
    """The heads of the queries, keys, values, output gates, betas and time steps."""
    key_heads, key_size = module.num_k_heads, module.head_k_dim
    heads, size = module.num_v_heads, module.head_v_dim
    widths = [key_heads * key_size] * 2 + [heads * size] * 2
    if hasattr(module, "in_proj_qkvz"):
        # Qwen3-Next puts each key head's parts together with those of its value heads.
        rows = b.project_with_gates(x, [module.in_proj_qkvz], [module.in_proj_ba])
        qkvz, gates = rows.split(sum(widths), 2 * heads)
        run = heads // key_heads
        parts = (1, key_size), (1, key_size), (run, size), (run, size)
        return qkvz.split_each(key_heads, *parts) + gates.split_each(key_heads, (run, 1), (run, 1))
    wide = [module.in_proj_qkv, module.in_proj_z]
    rows = b.project_with_gates(x, wide, [module.in_proj_b, module.in_proj_a])
    sizes = key_size, key_size, size, size, 1, 1
    return list(map(Slice.heads, rows.split(*widths, heads, heads), sizes))


def delta_net(b: Builder, x: Rows, module: Any) -> Pending:
    """A gated delta net: a short convolution, the delta rule, and a gated norm of each head."""
    *qkv, gate, beta, time_step = _delta_net_inputs(b, x, module)
    parts = convolve(b, qkv, module.conv1d, module.activation).split(*(each.width for each in qkv))
    queries, keys, values = (part.heads(each.size) for part, each in zip(parts, qkv, strict=True))
    store = b.layout.add_recurrent(b.index, DeltaState(values.count, keys.size, values.size))
    output = b.new_rows(values.width)
    heads, decay = output.heads(values.size), (time_step, module.A_log, module.dt_bias)
    b.ops.append(ops.DeltaRule(queries, keys, values, *decay, store, heads, beta))
    b.norm(heads, module.norm).write(output, False)
    b.modify(heads, gate, activation=b.activation(module.norm.first("activation") or "silu"))
    return b.project(output, module.out_proj)


def selective_scan(b: Builder, projected: Slice, module: Any) -> tuple[Slice, Slice]:
    """Mamba 2's short convolution and scan, of its projected input. Gives the output's gate too."""
    count, size, key_size = module.num_heads, module.head_dim, module.ssm_state_size
    widths = count * size, module.n_groups * key_size, module.n_groups * key_size
    gate, inputs, steps = projected.split(widths[0], sum(widths), count)
    parts = convolve(b, [inputs], module.conv1d, module.activation).split(*widths)
    values, keys, queries = map(Slice.heads, parts, (size, key_size, key_size))
    store = b.layout.add_recurrent(b.index, ScanState(count, key_size, size))
    output, decay = b.new_rows(widths[0]), (steps.heads(1), module.A_log, module.dt_bias)
    scan = queries, keys, values, *decay, store, output.heads(size), module.D
    b.ops.append(ops.Scan(*scan, *module.time_step_limit))
    return output, gate


def mamba2(b: Builder, x: Rows, module: Any) -> Pending:
    """The selective scan, and a gate before a norm of each group."""
    output, gate = selective_scan(b, b.rows(b.project(x, module.in_proj)), module)
    b.modify(output, gate, activation=Activation.SILU)
    return b.project(b.norm(output, module.norm), module.out_proj)
