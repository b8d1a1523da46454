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
QWEN_TYPES = (
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "qwen3_next",
    "qwen4_text",
    "qwen4_moe_text",
    "qwen4_exp_text",
)
_COUNTS = "num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"

# The layer lies after the model's last (DeepSeek, GLM), under "mtp", or in four lists (ERNIE).
_PREFIX = r"(model\.|language_model\.|llm\.)*((?=layers\.{}\.)|mtp\.|(?=mtp_\w+\.0\.))"
# The start of a name, and what it becomes. Each applies to the result of those before it.
_RENAMINGS = {
    r"layers\.{}\.|mtp_block\.0\.": "layers.0.",
    r"(layers\.0\.enorm|pre_fc_norm_embedding|mtp_emb_norm\.0)\.": "enorm.",
    r"(layers\.0\.hnorm|pre_fc_norm_hidden|mtp_hidden_norm\.0)\.": "hnorm.",
    r"(layers\.0\.eh_proj|fc|mtp_linear_proj\.0)\.": "eh_proj.",
    r"(layers\.0\.shared_head\.norm|norm|layers\.\d+\.final_layernorm)\.": "shared_head.norm.",
}
_SHARED_WITH_THE_MODEL = re.compile(r"(^|\.)(embed_tokens|shared_head\.head|lm_head)\.")
_WEIGHT_FILES = tuple(
    name + ending
    for name in ("model.safetensors", "pytorch_model.bin")
    for ending in ("", ".index.json")
)


def declares_mtp(config: Any) -> bool:
    return any(getattr(config, name, None) for name in _COUNTS)


def disclaim_mtp(config: Any) -> None:
    for name in [name for name in _COUNTS if getattr(config, name, None)]:
        setattr(config, name, 0)


def _from_safetensors(config: Any, origin: Origin) -> Tensors:
    stored = stored_quantization(origin.name, **origin.hub_options)
    if stored.get("quant_method") == "bigdl":
        return {}
    depth, everything = config.num_hidden_layers, read_checkpoint(origin.name, origin.hub_options)
    prefix = re.compile(_PREFIX.format(depth))
    found = {
        name[match.end() :]: tensor
        for name, tensor in everything.items()
        if (match := prefix.match(name)) and not _SHARED_WITH_THE_MODEL.search(name)
    }
    tensors = read_quantized(found, stored, origin.name) if stored and found else found
    for start, renamed in _RENAMINGS.items():
        pattern = re.compile(f"^({start.format(depth)})")
        tensors = {pattern.sub(renamed, name): tensor for name, tensor in tensors.items()}
    if "mtp_linear_proj.0.weight" in found:  # ERNIE's layer ends in the model's own norm
        tensors[FINAL_NORM] = everything["model.norm.weight"]
    halves = "fc_embedding.weight", "fc_hidden.weight"
    if tensors.keys() >= {*halves}:
        tensors[JOINT[2]] = torch.cat([tensors.pop(name).float() for name in halves], dim=1)
    if config.model_type in QWEN_TYPES:
        tensors |= {name: tensors[name].float() + 1 for name in JOINT[:2] if name in tensors}
    return tensors


def _from_gguf(path: str) -> Tensors:
    from .gguf.config import read_config
    from .gguf.container import local_file, read_gguf
    from .gguf.weights import read_prediction_block

    file = read_gguf(path, local_file)
    outside_layers = ("layers.", "hyper_connection_mixer.", FINAL_NORM, *JOINT)
    return {
        name if name.startswith(outside_layers) else f"layers.0.{name}": tensor
        for name, tensor in read_prediction_block(file, read_config(file, {})).items()
    }


def read_mtp_tensors(config: Any, origin: Origin) -> Tensors | None:
    """JOINT, whose norms are plain factors, and a decoder's `layers` with FINAL_NORM or a mixer.

    `config` is the text model's. None if the source has no such layer, or is no longer there.
    """
    if origin.gguf_path:
        is_there = declares_mtp(config) and not origin.is_lost
        tensors = _from_gguf(origin.gguf_path) if is_there else {}
    else:
        tensors = _from_safetensors(config, origin) if origin.has_any(_WEIGHT_FILES) else {}
    return tensors if tensors.keys() >= {*JOINT} else None
