"""Writes random weights of a Llama or Qwen3.5 shape straight to a GGUF file, at the disk's speed.

The types are those that `llama-quantize` gives a Q4_0 file. There is no tokenizer, which
llama.cpp's benchmarks do not need.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy

F32, Q4_0, Q6_K = (gguf.GGMLQuantizationType[name] for name in ("F32", "Q4_0", "Q6_K"))
ARCHITECTURES = {"llama": "llama", "qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"}
Shapes = dict[str, tuple[int, ...]]


def _delta_sizes(c: Any) -> tuple[int, int]:
    """The widths of a delta net's values, and of its convolution."""
    values = c.linear_num_value_heads * c.linear_value_head_dim
    return values, values + 2 * c.linear_num_key_heads * c.linear_key_head_dim


def _mixer(c: Any, layer: int) -> Shapes:
    size, is_qwen = c.hidden_size, c.model_type != "llama"
    if is_qwen and c.layer_types[layer] == "linear_attention":
        (values, channels), heads = _delta_sizes(c), c.linear_num_value_heads
        # llama.cpp's dense model takes these projections merged, and its mixture apart.
        inputs = {"attn_qkv_gate": channels + values, "ssm_beta_alpha": 2 * heads}
        if hasattr(c, "num_experts"):
            inputs = {
                "attn_qkv": channels,
                "attn_gate": values,
                "ssm_beta": heads,
                "ssm_alpha": heads,
            }
        return {f"{name}.weight": (rows, size) for name, rows in inputs.items()} | {
            "ssm_a": (heads,),
            "ssm_conv1d.weight": (channels, c.linear_conv_kernel_dim),
            "ssm_dt.bias": (heads,),
            "ssm_norm.weight": (c.linear_value_head_dim,),
            "ssm_out.weight": (size, values),
        }
    queries, keys = c.num_attention_heads * c.head_dim, c.num_key_value_heads * c.head_dim
    return {
        "attn_q.weight": ((1 + is_qwen) * queries, size),
        "attn_k.weight": (keys, size),
        "attn_v.weight": (keys, size),
        "attn_output.weight": (size, queries),
    } | {f"attn_{each}_norm.weight": (c.head_dim,) for each in "qk" if is_qwen}


def _mlp(c: Any) -> Shapes:
    def gated(suffix: str, width: int, *count: int) -> Shapes:
        wide = {f"ffn_{each}{suffix}.weight": (*count, width, size) for each in ("gate", "up")}
        return wide | {f"ffn_down{suffix}.weight": (*count, size, width)}

    size = c.hidden_size
    if not hasattr(c, "num_experts"):
        return gated("", c.intermediate_size)
    return (
        {"ffn_gate_inp.weight": (c.num_experts, size), "ffn_gate_inp_shexp.weight": (size,)}
        | gated("_exps", c.moe_intermediate_size, c.num_experts)
        | gated("_shexp", c.shared_expert_intermediate_size)
    )


def tensors(c: Any) -> Iterator[tuple[str, tuple[int, ...], Any, int]]:
    """Names, shapes, types and bytes."""
    shapes: Shapes = {"output_norm.weight": (c.hidden_size,)}
    shapes |= dict.fromkeys(("token_embd.weight", "output.weight"), (c.vocab_size, c.hidden_size))
    second = "ffn_norm.weight" if c.model_type == "llama" else "post_attention_norm.weight"
    for layer in range(c.num_hidden_layers):
        own = dict.fromkeys(("attn_norm.weight", second), (c.hidden_size,))
        shapes |= {f"blk.{layer}.{n}": s for n, s in (own | _mixer(c, layer) | _mlp(c)).items()}
    for name, shape in shapes.items():
        is_float = len(shape) == 1 or "conv1d" in name or "gate_inp" in name
        kind = F32 if is_float else Q6_K if name == "output.weight" else Q4_0
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        yield name, shape, kind, math.prod(shape) // weights * size


def _add_settings(writer: gguf.GGUFWriter, c: Any) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(c.vocab_size)
    writer.add_block_count(c.num_hidden_layers)
    writer.add_context_length(c.max_position_embeddings)
    writer.add_embedding_length(c.hidden_size)
    writer.add_head_count(c.num_attention_heads)
    writer.add_head_count_kv(c.num_key_value_heads)
    writer.add_key_length(c.head_dim)
    writer.add_value_length(c.head_dim)
    writer.add_layer_norm_rms_eps(c.rms_norm_eps)
    turned = int(c.head_dim * c.rope_parameters.get("partial_rotary_factor", 1))
    writer.add_rope_dimension_count(turned)
    if hasattr(c, "num_experts"):
        writer.add_expert_count(c.num_experts)
        writer.add_expert_used_count(c.num_experts_per_tok)
        writer.add_expert_feed_forward_length(c.moe_intermediate_size)
        writer.add_expert_shared_feed_forward_length(c.shared_expert_intermediate_size)
    else:
        writer.add_feed_forward_length(c.intermediate_size)
    if c.model_type != "llama":
        writer.add_rope_dimension_sections([turned // 2 - 2 * (turned // 6), *[turned // 6] * 2, 0])
        writer.add_ssm_conv_kernel(c.linear_conv_kernel_dim)
        writer.add_ssm_state_size(c.linear_key_head_dim)
        writer.add_ssm_group_count(c.linear_num_key_heads)
        writer.add_ssm_time_step_rank(c.linear_num_value_heads)
        writer.add_ssm_inner_size(_delta_sizes(c)[0])


def _pool(kind: Any, deviation: float) -> numpy.ndarray:
    """A prime number of blocks, so that no two rows or experts come out alike."""
    random, blocks = numpy.random.default_rng(0), 65521
    if kind == Q6_K:  # which the gguf package cannot round to; a block ends with its factor
        pool = random.integers(256, size=(blocks, gguf.GGML_QUANT_SIZES[kind][1]), dtype="u1")
        pool[:, -2:] = numpy.array([deviation / 1400], numpy.float16).view("u1")
        return pool.ravel()
    values = random.normal(0, deviation, (blocks, gguf.GGML_QUANT_SIZES[kind][0]))
    return gguf.quantize(values.astype(numpy.float32), kind).view("u1").ravel()


def write_gguf(config: Any, file: Path) -> None:
    writer = gguf.GGUFWriter(file, ARCHITECTURES[config.model_type])
    _add_settings(writer, config)
    for name, shape, kind, size in tensors(config):
        writer.add_tensor_info(name, shape, numpy.dtype("f4"), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    pools, loud = {kind: _pool(kind, 0.02) for kind in (F32, Q4_0, Q6_K)}, _pool(Q4_0, 2)
    for index, (name, shape, kind, size) in enumerate(tensors(config)):
        if "norm" in name or name.endswith("ssm_a"):
            data = numpy.full(shape, 1 if "norm" in name else -1, numpy.float32)
        else:
            # As in random_model.py, a loud embedding spreads the routers' choices.
            pool = loud if name == "token_embd.weight" else pools[kind]
            data = numpy.resize(numpy.roll(pool, 97 * index * gguf.GGML_QUANT_SIZES[kind][1]), size)
        writer.write_tensor_data(data)
    writer.close()
