"""Falcon-H1: every layer has Mamba 2 beside attention, and multipliers throughout."""

from typing import Any

from ...kernels.structs import Activation
from ..blocks.attention import HeadNorms, Heads, attention
from ..blocks.recurrent import selective_scan
from ..builder import Builder, Pending, Rows
from ..family import Family


def _mamba(b: Builder, x: Rows, module: Any) -> Pending:
    if module.in_proj.bias is not None and module.ssm_in_multiplier != 1:
        x, factor = b.combine(x, scale=module.ssm_in_multiplier), 1.0
    else:
        factor = module.ssm_in_multiplier
    projected, width = b.rows(b.project(x, module.in_proj)), module.intermediate_size
    parts = projected.split(width, width, *[module.groups_time_state_size] * 2, module.num_heads)
    for part, scale in zip(parts, b.config.ssm_multipliers, strict=True):
        b.modify(part, scale=scale * factor)
    output, gate = selective_scan(b, projected, module)
    is_gated_last = module.mamba_rms_norm and module.norm.norm_before_gate
    if not is_gated_last:
        b.modify(output, gate, activation=Activation.SILU)
    if module.mamba_rms_norm:
        b.norm(output.heads(width // module.n_groups), module.norm).write(output, False)
    if is_gated_last:
        b.modify(output, gate, activation=Activation.SILU)
    return b.project(output, module.out_proj)


def _scale_keys(b: Builder, heads: Heads, module: Any) -> HeadNorms:
    b.modify(heads.keys, scale=module.key_multiplier)
    return [None, None]


def _mlp(b: Builder, x: Rows, module: Any) -> Pending:
    wide = b.rows(b.project(x, module.gate_proj, module.up_proj))
    gate, up = wide.split(*[module.down_proj.in_features] * 2)
    b.modify(up, gate, activation=b.activation(module.act_fn), gate_scale=module.gate_multiplier)
    return b.project(up, module.down_proj)


def layer(b: Builder, m: Any) -> None:
    b.common.is_indivisible = True  # no layer of our cache shows both kinds of state
    x = b.norm(b.hidden, m.input_layernorm)
    scanned = _mamba(b, x, m.mamba)
    attended = attention(
        b, b.scaled(x, m.attention_in_multiplier), m.self_attn, prepare=_scale_keys
    )
    b.residual(
        b.sum(b.scaled(scanned, m.ssm_out_multiplier), b.scaled(attended, m.attn_out_multiplier))
    )
    x = _mlp(b, b.norm(b.hidden, m.pre_ff_layernorm), m.feed_forward)
    b.residual(x, m.feed_forward.down_multiplier)


FAMILY = Family(
    "Falcon-H1, Falcon-H1R",
    layer,
    final="final_layernorm",
    lookup_scale="embedding_multiplier",
    logits=lambda config, logits: logits * config.lm_head_multiplier,
    layer_gives_pair=True,
)
