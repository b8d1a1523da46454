"""The original tensors, under the names of transformers' GLM. They stay views of their files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..checkpoints.origin import find_file
from ..formats import FORMATS
from ..formats.reference import encode
from ..kernels.memory import evict, is_file_backed
from ..quantize.config import LowBitConfig
from ..quantize.quantizer import read_tensors
from ..quantize.rounding import choose_input_scale, not_finite_error, pack
from ..quantize.selection import vocabulary_format
from .config import ChatGLMConfig

_TABLES = {
    "embedding.word_embeddings": "model.embed_tokens",
    "output_layer": "lm_head",
}
_LAYER_NORMS = ("input_layernorm", "post_attention_layernorm")
_LAYER_MATRICES = {
    "self_attention.dense": "self_attn.o_proj",
    "mlp.dense_h_to_4h": "mlp.gate_up_proj",
    "mlp.dense_4h_to_h": "mlp.down_proj",
}

# A native name, its tensor, and for the -int4 and -int8 checkpoints each row's scale.
_Entry = tuple[str, torch.Tensor, torch.Tensor | None]


def _weight_files(source: str, options: dict[str, Any]) -> list[str]:
    kinds = {True: ["model.safetensors"], False: ["pytorch_model.bin"]}
    for name in kinds.get(options.get("use_safetensors"), kinds[True] + kinds[False]):  # type: ignore[arg-type]
        if single := find_file(source, name, options):
            return [single]
        if index := find_file(source, f"{name}.index.json", options):
            shards = json.loads(Path(index).read_text(encoding="utf-8"))["weight_map"].values()
            files = {shard: find_file(source, shard, options) for shard in sorted(set(shards))}
            if missing := [shard for shard, file in files.items() if file is None]:
                raise OSError(f"{source} lacks {missing[0]}. Download the model again.")
            return [file for file in files.values() if file]
    raise OSError(
        f"{source} has neither model.safetensors nor pytorch_model.bin, nor their shards."
    )


def _entries(stored: dict[str, torch.Tensor], config: Any, source: str) -> Iterator[_Entry]:
    layout = config.original_layout

    def take(name: str) -> torch.Tensor:
        if f"transformer.{name}" not in stored:
            raise ValueError(f"{source} lacks transformer.{name}. Download the model again.")
        return stored[f"transformer.{name}"]

    def scale(name: str) -> torch.Tensor | None:
        return take(f"{name}.weight_scale") if layout["bits"] else None

    def split(rows: torch.Tensor | None) -> Any:
        """Into queries, keys and values."""
        if rows is None:
            return None, None, None
        sizes = [config.num_attention_heads * config.head_dim]
        sizes += [config.num_key_value_heads * config.head_dim] * 2
        if len(rows) != sum(sizes):
            raise ValueError(f"The query_key_value tensors of {source} do not fit its config.json.")
        if layout["grouped"]:
            return rows.split(sizes)
        return [
            part.flatten(0, 1) for part in rows.unflatten(0, (-1, 3, config.head_dim)).unbind(1)
        ]

    for old, new in (*_TABLES.items(), ("encoder.final_layernorm", "model.norm")):
        yield f"{new}.weight", take(f"{old}.weight"), None
    for index in range(config.num_hidden_layers):
        old, new = f"encoder.layers.{index}", f"model.layers.{index}"
        for norm in _LAYER_NORMS:
            yield f"{new}.{norm}.weight", take(f"{old}.{norm}.weight"), None
        for before, after in _LAYER_MATRICES.items():
            yield f"{new}.{after}.weight", take(f"{old}.{before}.weight"), scale(f"{old}.{before}")
        qkv = f"{old}.self_attention.query_key_value"
        biases = split(take(f"{qkv}.bias") if config.attention_bias else None)
        parts = zip("qkv", split(take(f"{qkv}.weight")), split(scale(qkv)), biases, strict=True)
        for letter, weight, row_scale, bias in parts:
            yield f"{new}.self_attn.{letter}_proj.weight", weight, row_scale
            if bias is not None:
                yield f"{new}.self_attn.{letter}_proj.bias", bias, None


def _levels(weight: torch.Tensor, bits: int) -> torch.Tensor:
    """int8 [rows, columns]. Nibbles are two's complement, the even column in the high one."""
    return weight if bits == 8 else torch.stack((weight >> 4, weight << 4 >> 4), dim=-1).flatten(1)


def _from_quantized(entry: _Entry, bits: int, low_bit: LowBitConfig | None) -> torch.Tensor:
    """A tensor of an -int4 or -int8 checkpoint: packed if `low_bit` says so, else in float."""
    name, tensor, scale = entry
    stays_float = low_bit is None or any(part in name for part in low_bit.modules_to_not_convert)
    if scale is not None:
        if tensor.dtype != torch.int8 or scale.shape != tensor.shape[:1]:
            raise ValueError(f"{name} is not stored as quantization_bit={bits} says.")
        if not scale.isfinite().all():
            raise not_finite_error(name)
        tensor, scale = _levels(tensor, bits), scale[:, None]
    if low_bit is None or stays_float or tensor.dim() == 1:
        return tensor.clone() if scale is None else tensor * scale.float()
    format = FORMATS[low_bit.format]
    if scale is None:
        format = vocabulary_format(format)
    elif format.name == "sym_int8" or (bits == 4 and format.name in ("int4", "sym_int4")):
        # These values fit a format exactly, and rounding them again would only lose.
        format = FORMATS["sym_int8" if format.bits == 8 else "sym_int4"]
        return encode(format, tensor.view(torch.uint8) + 2 ** (format.bits - 1), scale).data
    else:
        tensor = tensor * scale.float()
    return pack(tensor, format, choose_input_scale([tensor], format, None), name, consume=True).data


def read_original(
    source: str, config: ChatGLMConfig, low_bit: LowBitConfig | None, options: dict[str, Any]
) -> dict[str, torch.Tensor]:
    """A state dict. That of a quantized checkpoint is packed already, if `low_bit` is given."""
    assert config.original_layout is not None
    bits = config.original_layout["bits"]
    if bits not in (0, 4, 8):
        raise ValueError(f"{source} has quantization_bit={bits}; only 4 and 8 exist.")
    expected_rows = {
        "embed_tokens": config.vocab_size,
        "lm_head": config.vocab_size,
        "gate_up_proj": 2 * config.intermediate_size,
        **dict.fromkeys(("q_proj", "k_proj", "v_proj")),  # checked as they are split
    }
    state = {}
    for entry in _entries(read_tensors(_weight_files(source, options), "cpu"), config, source):
        name, tensor, _ = entry
        rows = expected_rows.get(name.split(".")[-2], config.hidden_size)
        if rows is not None and tensor.shape[:1] != (rows,):
            raise ValueError(
                f"{name} in {source} has shape {tuple(tensor.shape)}, and config.json calls for "
                f"{rows} rows. Download the model again."
            )
        state[name] = _from_quantized(entry, bits, low_bit) if bits else tensor
        if bits and is_file_backed(tensor):
            evict(tensor)
    return state
