"""Finds the tensors of a checkpoint's multi-token-prediction layer, which transformers skips."""

import re
from typing import Any

import torch

from .files import read_checkpoint
from .foreign import stored_quantization
from .origin import Origin
from .quantized.layers import read_quantized

Tensors = dict[str, torch.Tensor]
# What joins a token's embedding and a hidden state: a norm for each, and a projection of both.
JOINT = ("enorm.weight", "hnorm.weight", "eh_proj.weight")
FINAL_NORM = "shared_head.norm.weight"
# These keep the layer under "mtp", whatever their configs say. Their norms multiply by 1 + weight.
QWEN_TYPES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
_QWEN_PREFIX = r"(model\.)?(language_model\.)?mtp\.(layers\.0\.|(?!layers\.))"
_QWEN_NAMES = {
    "pre_fc_norm_embedding.weight": "enorm.weight",
    "pre_fc_norm_hidden.weight": "hnorm.weight",
    "fc.weight": "eh_proj.weight",
    "norm.weight": FINAL_NORM,
}
_SHARED_WITH_THE_MODEL = re.compile(r"embed_tokens\.|shared_head\.head\.|lm_head\.")
_WEIGHT_FILES = tuple(
    name + ending
    for name in ("model.safetensors", "pytorch_model.bin")
    for ending in ("", ".index.json")
)


def _from_safetensors(config: Any, origin: Origin) -> Tensors:
    stored = stored_quantization(origin.name, **origin.hub_options)
    if stored.get("quant_method") == "bigdl":
        return {}
    is_qwen = config.model_type in QWEN_TYPES
    prefix = re.compile(
        _QWEN_PREFIX if is_qwen else rf"model\.layers\.{config.num_hidden_layers}\."
    )
    tensors = {
        name[match.end() :]: tensor
        for name, tensor in read_checkpoint(origin.name, origin.hub_options).items()
        if (match := prefix.match(name)) and not _SHARED_WITH_THE_MODEL.match(name, match.end())
    }
    tensors = read_quantized(tensors, stored, origin.name) if stored and tensors else tensors
    if is_qwen:
        tensors = {_QWEN_NAMES.get(name, name): tensor for name, tensor in tensors.items()}
        tensors |= {name: tensors[name].float() + 1 for name in JOINT[:2] if name in tensors}
    return tensors


def _from_gguf(path: str) -> Tensors:
    from .gguf.config import read_config
    from .gguf.container import local_file, read_gguf
    from .gguf.weights import read_prediction_block

    file = read_gguf(path, local_file)
    return read_prediction_block(file, read_config(file, {}))


def read_mtp_tensors(config: Any, origin: Origin) -> Tensors | None:
    """A decoder layer's tensors, with FINAL_NORM and JOINT, whose norms are plain factors.

    `config` is the text model's. None if the source has no such layer, or is no longer there.
    """
    if origin.gguf_path:
        is_there = getattr(config, "mtp_num_hidden_layers", 0) and not origin.is_lost
        tensors = _from_gguf(origin.gguf_path) if is_there else {}
    else:
        tensors = _from_safetensors(config, origin) if origin.has_any(_WEIGHT_FILES) else {}
    return tensors if tensors.keys() >= {*JOINT, FINAL_NORM} else None
