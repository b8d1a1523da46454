"""The original tensors, under the names of transformers' GLM. They stay views of their files."""

from collections.abc import Iterator
from typing import Any

import torch

from ..checkpoints.leftovers import Recorded, any_of, listed, unsupported
from ..formats import FORMATS
from ..formats.panels import Fields
from ..formats.rounded import RoundedMatrix
from ..kernels.memory import releaser
from ..kernels.structs import GROUP_SIZE
from ..nn.sources import RoundedSource, rows_of, stacked_rows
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
# The rotary table is computed. What lies outside the transformer is the head of another class.
_HARMLESS = any_of(r".*\.inv_freq (?!transformer\.).*")

# A native name, its tensor, and for the -int4 and -int8 checkpoints each row's scale.
_Entry = tuple[str, torch.Tensor, torch.Tensor | None]


def _entries(stored: dict[str, torch.Tensor], config: Any, source: str) -> Iterator[_Entry]:
    layout = config.original_layout

    def take(name: str) -> torch.Tensor:
        halves = [
            f"transformer.{name}".replace("dense_h_to_4h", half)
            for half in ("gate_proj", "up_proj")
        ]
        if f"transformer.{name}" not in stored and all(half in stored for half in halves):
            return stacked_rows([stored[half] for half in halves])  # as ipex-llm saves them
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
        numbers = torch.arange(len(rows))
        by_head = (
            numbers.view(-1, 3, config.head_dim).transpose(0, 1).flatten(1)
            if not layout["grouped"]
            else None
        )
        return [
            rows_of(rows, own) for own in (numbers.split(sizes) if by_head is None else by_head)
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


def _rounded(name: str, weight: torch.Tensor, scale: torch.Tensor, bits: int) -> torch.Tensor:
    """Levels are two's complement. With 4 bits, the even column is in the high nibble."""
    if weight.dtype != torch.int8 or weight.dim() != 2 or scale.shape != weight.shape[:1]:
        raise ValueError(f"{name} is not stored as quantization_bit={bits} says.")
    columns = weight.shape[1] * 8 // bits

    def read(rows: torch.Tensor) -> Fields:
        codes = weight[rows].view(torch.uint8) ^ (0x88 if bits == 4 else 0x80)
        codes = torch.stack((codes >> 4, codes & 15), dim=-1).flatten(1) if bits == 4 else codes
        return Fields(codes, scale[rows, None, None].expand(-1, -(-columns // GROUP_SIZE), 1))

    format = FORMATS["sym_int4" if bits == 4 else "sym_int8"]
    format = format if scale.dtype == torch.float16 else format.with_float_scales()
    return RoundedSource.of(
        RoundedMatrix(format, len(weight), columns, read, release=releaser(weight))
    )


def native_state(
    stored: dict[str, torch.Tensor], config: ChatGLMConfig, source: str
) -> dict[str, torch.Tensor]:
    """A state dict. In that of a quantized checkpoint, the matrices are rounded sources."""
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
    state, stored = {}, Recorded(stored)
    for entry in _entries(stored, config, source):
        name, tensor, scale = entry
        rows = expected_rows.get(name.split(".")[-2], config.hidden_size)
        if rows is not None and tensor.shape[:1] != (rows,):
            raise ValueError(
                f"{name} in {source} has shape {tuple(tensor.shape)}, and config.json calls for "
                f"{rows} rows. Download the model again."
            )
        state[name] = tensor if scale is None else _rounded(name, tensor, scale, bits)
    # The caller may ask for fewer layers, and AutoGPTQ gives every layer a bias.
    cut = range(config.num_hidden_layers, config.original_layout.get("layers") or 0)
    cut_layers = tuple(f"transformer.encoder.layers.{index}." for index in cut)
    unused = [
        name
        for name, tensor in stored.leftovers(_HARMLESS).items()
        if not name.startswith(cut_layers) and (not name.endswith(".bias") or tensor.any())
    ]
    if unused:
        raise unsupported(source, f"its config.json leaves no place for {listed(unused)}")
    return state
