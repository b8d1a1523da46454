"""Attention with a key and a value for each group of heads."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ...kernels.structs import Activation, Pairing
from ...ops import definitions as ops
from ...ops.operands import Attention, Norm, Slice, require
from ...state.layout import KV
from ..builder import Builder, Pending, Rows

HeadNorms = list[Norm | None]  # of the queries and of the keys


class Heads(NamedTuple):
    queries: Slice
    keys: Slice
    values: Slice
    gate: Slice | None = None  # of the output: a column for each head, or as many as it has


class Chosen(NamedTuple):
    """From an indexer: the numbers of the runs of tokens that each token sees."""

    runs: Slice | None = None
    run: int = 1


def rotary_table(b: Builder) -> int:
    kind = b.config.layer_types[b.index] if b.family.rotary_per_layer_type else None
    return b.family.rotary_kinds(b.config).index(kind)


def angles(b: Builder, size: int, table: int | None = None) -> Slice:
    """For Rotate. They turn `size` columns."""
    rows = b.new_rows(size)
    b.ops.append(ops.Angles(rotary_table(b) if table is None else table, rows))
    return rows


def scale_by_position(b: Builder, queries: Slice) -> None:
    """The family's `query_scale` is the table after the rotary ones."""
    scale, _ = angles(b, 2, len(b.family.rotary_kinds(b.config))).split(1, 1)
    b.modify(queries, scale)


def _project_groups(b: Builder, x: Rows, projection: Any, size: int) -> Heads:
    """GPT-NeoX's layout, in which each key and value follow the queries that read them."""
    count = b.config.num_attention_heads
    groups = (projection.out_features // size - count) // 2
    require(groups > 0)
    rows = b.rows(b.project(x, projection))
    return Heads(*rows.split_each(groups, (count // groups, size), (1, size), (1, size)))


def project_heads(
    b: Builder, x: Rows, module: Any, gate: Any = None, gate_in_queries: bool = False
) -> Heads:
    """`gate` is a projection. With `gate_in_queries`, each head's query is followed by its gate."""
    size = module.first("head_size") or module.head_dim
    if grouped := module.first("query_key_value"):
        return _project_groups(b, x, grouped, size)
    if merged := module.first("qkv_proj"):
        projections, kv_widths = [merged], [b.config.num_key_value_heads * size] * 2
    else:
        projections = [module.first("q_gate_proj") or module.q_proj, module.k_proj, module.v_proj]
        query_width, *kv_widths = (each.out_features for each in projections)
        # With grouped heads the values' projection is small, and many heads read its error.
        b.add_bits(2 if kv_widths[0] < query_width else 1, module.v_proj)
    width = sum(each.out_features for each in projections) - sum(kv_widths)
    count, gate_width = width // (size * (1 + gate_in_queries)), gate.out_features if gate else 0
    if gate_width == count:
        rows = b.project_with_gates(x, projections, [gate])
    else:
        rows = b.rows(b.project(x, *projections, *[gate] * bool(gate)))
    queries, keys, values, own_gate = rows.split(width, *kv_widths, gate_width)
    queries, *gates = queries.split_each(count, *[(1, size)] * (1 + gate_in_queries))
    gates += [own_gate.heads(gate_width // count)] if gate else []
    return Heads(
        queries, keys.heads(size), values.heads(module.first("v_head_dim") or size), *gates
    )


def head_norms(b: Builder, heads: Heads, module: Any) -> HeadNorms:
    """A norm over all heads at once is applied here. WriteKV is left to apply any other."""
    norms: HeadNorms = []
    for own, short, long in ((heads.queries, "q", "query"), (heads.keys, "k", "key")):
        found = module.first(f"{short}_norm", f"{short}_layernorm", f"{long}_layernorm", "qk_norm")
        norm = found and b.norm_of(found)
        if norm and norm.weight is not None and norm.weight.shape == (own.width,) and own.count > 1:
            whole = Slice(own.buffer, own.offset, own.width)
            b.ops.append(ops.Normalize(whole, norm, whole))
            norm = None
        norms.append(norm)
    return norms


def turn_before_norms(
    b: Builder, heads: Heads, module: Any, pairing: Pairing, is_backward: bool = False
) -> HeadNorms:
    """In place of `head_norms` and of WriteKV's RoPE, which follows the norms."""
    turning = angles(b, heads.keys.size)
    if is_backward:
        b.modify(turning.split(*[turning.size // 2] * 2)[1], scale=-1.0)
    b.ops += [ops.Rotate(each, None, turning, pairing) for each in (heads.queries, heads.keys)]
    return head_norms(b, heads, module)


def window_of_type(b: Builder) -> int | None:
    """The config's window, in the layers whose type has one."""
    is_sliding = b.config.layer_types[b.index] == "sliding_attention"
    return b.config.sliding_window if is_sliding else None


def cache_heads(
    b: Builder,
    heads: Heads,
    module: Any,
    *,
    window: int | None = None,
    is_chunked: bool = False,
    pairing: Pairing | None = Pairing.HALVES,
    prepare: Callable[[Builder, Heads, Any], HeadNorms] = head_norms,
    scale: float | None = None,
    is_sparse: bool = False,
) -> Attention:
    """Normalizes and turns queries and keys, and stores keys and values. No `pairing`: no RoPE.

    `prepare` adds any ops that change the heads before that, and gives the norms.
    """
    queries, keys, values, _ = heads
    value_size = None if values.size == keys.size else values.size
    spec = KV(keys.count, keys.size, min(window or 0, 2**31 - 1), value_size, is_sparse)
    store = b.layout.add_kv(b.index, spec)
    if not module.is_causal:
        b.refuse("its attention is not causal")
    soft_cap = b.family.attention_soft_cap and getattr(b.config, b.family.attention_soft_cap)
    scale = module.scaling if scale is None else scale
    described = Attention(
        store, queries.count, scale, soft_cap or 0, is_chunked, b.family.sees_whole_span
    )
    query_norm, key_norm = prepare(b, heads, module)
    turning = (-1, Pairing.HALVES) if pairing is None else (rotary_table(b), pairing)
    b.ops.append(ops.WriteKV(queries, keys, values, query_norm, key_norm, *turning, described))
    return described


def attend(
    b: Builder,
    queries: Slice,
    described: Attention,
    module: Any,
    gate: Slice | None = None,
    gate_activation: Activation = Activation.SIGMOID,
    chosen: Chosen | None = None,
) -> Slice:
    attended = b.new_rows(queries.count * described.value_size)
    heads, sinks = attended.heads(described.value_size), module.first("sinks")
    b.ops.append(ops.Attend(queries, described, heads, sinks, None, *chosen or Chosen()))
    if gate is not None:
        b.modify(heads, gate, activation=gate_activation)
    return attended


def project_output(b: Builder, attended: Rows, module: Any) -> Pending:
    output = module.first("o_proj", "out_proj", "dense") or module.o_proj
    if b.index < b.config.num_hidden_layers // 3:  # these measure most sensitive
        b.add_bits(1, output)
    return b.project(attended, output)


def attention(
    b: Builder,
    x: Rows,
    module: Any,
    *,
    gate: Any = None,
    gate_in_queries: bool = False,
    gate_activation: Activation = Activation.SIGMOID,
    scales_by_position: bool = False,
    chosen: Chosen | None = None,
    **facts: Any,
) -> Pending:
    """The steps above in turn. `facts` are those of `cache_heads`."""
    heads = project_heads(b, x, module, gate, gate_in_queries)
    described = cache_heads(b, heads, module, is_sparse=chosen is not None, **facts)
    if scales_by_position:
        scale_by_position(b, heads.queries)
    attended = attend(b, heads.queries, described, module, heads.gate, gate_activation, chosen)
    return project_output(b, attended, module)
