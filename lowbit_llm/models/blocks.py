"""The parts that families make their layers of. Each gives what it adds to the residual."""

from typing import Any

from ..ops import definitions as ops
from ..ops.definitions import Slice
from ..state.layout import ConvHistory, DeltaState
from .builder import Builder, Pending, Rows


def attention(
    b: Builder,
    x: Rows,
    module: Any,
    *,
    window: int | None = None,
    head_norms: bool = False,
    rotary: bool = True,
    interleaved: bool = False,
    output_gate: bool = False,
) -> Pending:
    """With `output_gate`, the queries' projection gives each head's query and then its gate."""
    store, config = b.layout.add_kv(b.index, b.kv_spec(window)), b.config
    heads, size = config.num_attention_heads, store.spec.head_size
    if not module.is_causal:
        b.refuse("its attention is not causal")
    names = ["qkv_proj"] if hasattr(module, "qkv_proj") else ["q_proj", "k_proj", "v_proj"]
    qkv = b.rows(b.project(x, *(getattr(module, name) for name in names)))
    kv_width = store.spec.kv_heads * size
    queries, keys, values = qkv.split(heads * size * (1 + output_gate), kv_width, kv_width)
    queries, *gates = queries.split_each(heads, *[(1, size)] * (1 + output_gate))

    soft_cap = b.family.attention_soft_cap and getattr(config, b.family.attention_soft_cap)
    described = ops.Attention(store, heads, module.scaling, soft_cap or 0)
    norms = [
        b.rms_norm(getattr(module, name)) if head_norms else None for name in ("q_norm", "k_norm")
    ]
    kind = config.layer_types[b.index] if b.family.rotary_per_layer_type else None
    table = b.family.rotary_kinds(config).index(kind) if rotary else -1
    keys, values = keys.heads(size), values.heads(size)
    b.ops.append(
        ops.WriteKV(queries, keys, values, norms[0], norms[1], table, interleaved, described)
    )
    b.end_of_state()
    attended = b.new_rows(heads * size)
    b.ops.append(ops.Attend(queries, gates[0] if gates else None, described, attended.heads(size)))
    return b.project(attended, module.o_proj)


def gated_mlp(b: Builder, x: Rows, module: Any) -> Pending:
    """Gate and up may be one projection, as in Phi-3 and GLM."""
    is_merged = hasattr(module, "gate_up_proj")
    names = ["gate_up_proj"] if is_merged else ["gate_proj", "up_proj"]
    source, norm = b.source_of(x)
    gate_up, down = tuple(b.linear(getattr(module, n)) for n in names), b.linear(module.down_proj)
    activation = b.activation(module.activation_fn if is_merged else module.act_fn)

    def write(destination: Slice, accumulate: bool) -> None:
        b.ops.append(ops.GatedMlp(source, norm, gate_up, down, activation, destination, accumulate))

    return Pending(down.rows, write)


def mlp_or_moe(b: Builder, x: Rows, module: Any, *, renormalize: bool | None = None) -> Pending:
    """A mixture with softmax routing, and perhaps a gated shared expert, if the module has experts.

    Unless `renormalize` says, the router's `norm_topk_prob` does.
    """
    if not hasattr(module, "experts"):
        return gated_mlp(b, x, module)
    source, router, shared = b.rows(x), module.gate, None
    if hasattr(module, "shared_expert"):
        output = b.rows(gated_mlp(b, source, module.shared_expert))
        shared = output, b.project_with_gates(source, [], [module.shared_expert_gate])
    experts = b.experts(module.experts, router.top_k)
    scores, routing = b.new_rows(experts.count), b.new_rows(2 * experts.per_token)
    renormalizes = bool(router.norm_topk_prob) if renormalize is None else renormalize

    def write(destination: Slice, accumulate: bool) -> None:
        b.ops.append(ops.FloatProject(source, router.weight, scores))
        b.ops.append(ops.Route(scores, renormalizes, routing))
        b.ops.append(ops.RoutedExperts(source, routing, experts, destination, accumulate))
        if shared is not None:
            b.ops.append(ops.AddGated(*shared, destination))

    return Pending(experts.hidden_size, write)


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
    config = b.config
    state = DeltaState(
        config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim
    )
    channels = 2 * config.linear_num_key_heads * state.key_size + state.heads * state.value_size
    history = b.layout.add_recurrent(b.index, ConvHistory(channels, config.linear_conv_kernel_dim))
    store = b.layout.add_recurrent(b.index, state)
    if {module.activation, getattr(module.norm, "activation", "silu")} - {"silu", "swish"}:
        b.refuse("its delta net's activation is not SiLU")
    if module.conv1d.bias is not None:
        b.refuse("its convolution has a bias")

    *qkv, gate, beta, time_step = _delta_net_inputs(b, x, module)
    mixed, output = b.new_rows(channels), b.new_rows(qkv[2].width)
    b.ops.append(ops.Conv(tuple(qkv), module.conv1d.weight, history, mixed))
    parts = mixed.split(*(each.width for each in qkv))
    queries, keys, values = (part.heads(each.size) for part, each in zip(parts, qkv, strict=True))
    heads, decay = output.heads(values.size), (module.A_log, module.dt_bias)
    b.ops.append(ops.DeltaRule(queries, keys, values, beta, time_step, *decay, store, heads))
    b.end_of_state()
    b.ops.append(ops.Normalize(heads, b.rms_norm(module.norm, is_gated=True), gate, heads))
    return b.project(output, module.out_proj)


def pre_norm_layer(
    b: Builder, layer: Any, *, renormalize: bool | None = None, **facts: Any
) -> None:
    """Llama's layer: attention with these facts and then an MLP or a mixture, each after a norm."""
    b.residual(attention(b, b.norm(b.hidden, layer.input_layernorm), layer.self_attn, **facts))
    x = b.norm(b.hidden, layer.post_attention_layernorm)
    b.residual(mlp_or_moe(b, x, layer.mlp, renormalize=renormalize))
