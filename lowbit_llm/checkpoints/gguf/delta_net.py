"""The gated delta nets of Qwen3.5 and Qwen3-Next, from llama.cpp's layout to transformers'."""

from dataclasses import replace

import torch

from ...nn.sources import ComputedSource, RoundedSource, rows_of, stacked_rows
from .layout import Block
from .steps import split_rows


def _by_key_head(heads: int, *sizes: int) -> list[torch.Tensor]:
    """The rows of each part of a matrix that holds a share of every part for one key head, then
    for the next. This is how Qwen3-Next merges its projections."""
    rows = torch.arange(sum(sizes)).view(heads, -1)
    return [part.flatten() for part in rows.split([size // heads for size in sizes], 1)]


def _reordered_columns(matrix: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """matrix[:, order]. Rounded blocks stay as they are, and their inputs are reordered."""
    if matrix.shape[1] != len(order):
        raise ValueError(f"its ssm_out has {matrix.shape[1]} columns where {len(order)} are needed")
    if (order.diff() == 1).all():
        return matrix
    if isinstance(matrix, RoundedSource):
        return RoundedSource.of(replace(matrix.matrix, input_order=order.argsort().int()))
    if isinstance(matrix, ComputedSource):
        values, *rest = matrix.details
        return ComputedSource.of(matrix.shape, lambda: values()[:, order], *rest)
    return matrix[:, order]


def take_delta_net(own: Block, is_tiled: bool) -> None:
    """A step. transformers keeps the value heads of one key head together. A tiled file has the
    first value head of every key head, then the second of each, and so on.
    """
    config = own.config
    if dict(enumerate(config.layer_types)).get(own.index or 0) != "linear_attention":
        return
    key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
    keys, values = key_heads * config.linear_key_head_dim, heads * config.linear_value_head_dim
    channels = 2 * keys + values
    if len(own["ssm_conv1d.weight"]) != channels:
        raise ValueError(f"its ssm_conv1d lacks the {channels} channels that its metadata gives")
    *qkv, z = _by_key_head(key_heads, keys, keys, values, values)
    b, a = _by_key_head(key_heads, heads, heads)
    merged_rows = {
        "ssm_in": {"attn_qkv": torch.cat(qkv), "attn_gate": z},
        "ssm_ba": {"ssm_beta": b, "ssm_alpha": a},
        "attn_qkv_gate": {
            "attn_qkv": torch.arange(channels),
            "attn_gate": channels + torch.arange(values),
        },
        "ssm_beta_alpha": {
            "ssm_beta": torch.arange(heads),
            "ssm_alpha": heads + torch.arange(heads),
        },
    }
    for merged, parts in merged_rows.items():
        split_rows(own, merged, parts)

    # The file's place for each of transformers' heads, values and channels.
    head_order = torch.arange(heads)
    head_order = head_order.view(-1, key_heads).T.flatten() if is_tiled else head_order
    value_order = torch.arange(values).view(heads, -1)[head_order].flatten()
    channel_order = torch.cat((torch.arange(2 * keys), 2 * keys + value_order))

    def take(name: str, order: torch.Tensor) -> torch.Tensor:
        if len(tensor := own.pop(name)) != len(order):
            raise ValueError(f"its {name} has {len(tensor)} rows where {len(order)} are needed")
        return rows_of(tensor, order)

    found = {
        "in_proj_qkv.weight": take("attn_qkv.weight", channel_order),
        "in_proj_z.weight": take("attn_gate.weight", value_order),
        "in_proj_b.weight": take("ssm_beta.weight", head_order),
        "in_proj_a.weight": take("ssm_alpha.weight", head_order),
        "conv1d.weight": take("ssm_conv1d.weight", channel_order)[:, None],
        "A_log": take("ssm_a", head_order).float().neg().log(),
        "dt_bias": take("ssm_dt.bias", head_order),
        "norm.weight": own.pop("ssm_norm.weight"),
        "out_proj.weight": _reordered_columns(own.pop("ssm_out.weight"), value_order),
    }
    if config.model_type == "qwen3_next":
        for names, rows in ((("qkv", "z"), (*qkv, z)), (("b", "a"), (b, a))):
            stacked = stacked_rows([found.pop(f"in_proj_{name}.weight") for name in names])
            found[f"in_proj_{''.join(names)}.weight"] = rows_of(stacked, torch.cat(rows).argsort())
    own.found |= {f"linear_attn.{name}": tensor for name, tensor in found.items()}
