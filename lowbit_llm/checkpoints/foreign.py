"""Tells what a name or path holds, and opens checkpoints that other programs quantized."""

import copy
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig

from .atomic import finish_interrupted_save
from .bigdl import FORMAT_KEY, read_bigdl
from .files import read_checkpoint
from .folder import check_source, require_config
from .origin import find_file, hub_options
from .quantized.layers import check_settings, read_quantized

Location = str | os.PathLike[str]
# Builds a config's model on the meta device.
BuildEmpty = Callable[[Any], Any]


@dataclass
class Foreign:
    config: Any
    state: dict[str, torch.Tensor]
    generation_config: Any
    tokenizer: Any = None


def _local_json(source: Location, name: str, options: dict[str, Any]) -> dict[str, Any]:
    path = Path(source, options.get("subfolder") or "", name)
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise OSError(f"{path} is damaged ({error}). Download or save the model again.") from None


def stored_quantization(source: Location, **options: Any) -> dict[str, Any]:
    """How a checkpoint is quantized, with at least its `quant_method`. Empty if it is in float."""
    if (
        options.get("gguf_file")
        or str(source).lower().endswith(".gguf")
        and not os.path.isdir(source)
    ):
        return {"quant_method": "gguf"}
    finish_interrupted_save(Path(source, options.get("subfolder") or ""))
    check_source(source, options.get("subfolder"))
    if options.get("config") is None:
        require_config(Path(source, options.get("subfolder") or ""))
    config, _ = PreTrainedConfig.get_config_dict(source, **hub_options(options))
    if format := (_local_json(source, "bigdl_config.json", options) | config).get(FORMAT_KEY):
        return {"quant_method": "bigdl", "format": format}
    # Early quantizers kept their settings in files of their own.
    for name, method in (("quantize_config.json", "gptq"), ("hf_quant_config.json", "modelopt")):
        if "quantization_config" not in config and (settings := _local_json(source, name, options)):
            return {"quant_method": method, **settings}
    return config.get("quantization_config") or {}


def _read_gguf(
    source: Location, options: dict[str, Any], tokenizer: Any, build_empty: BuildEmpty
) -> Foreign:
    from .gguf.config import read_config
    from .gguf.container import read_gguf
    from .gguf.tokenizer import read_tokenizer, special_token_ids
    from .gguf.weights import read_weights

    name = options.get("gguf_file")
    if name is None or os.path.isfile(name):
        file = read_gguf(
            os.fspath(name or source), lambda path: path if os.path.isfile(path) else None
        )
    else:
        file = read_gguf(os.fspath(name), lambda each: find_file(os.fspath(source), each, options))
    config = read_config(file, special_token_ids(file))
    state = read_weights(file, config)
    try:
        expected = build_empty(config).state_dict()
    except (RuntimeError, ArithmeticError, AssertionError, TypeError) as error:
        raise file.damaged(error) from None
    for key, tensor in expected.items():
        found = state.get(key, state.get(f"model.{key}"))
        if found is not None and found.shape != tensor.shape:
            raise file.damaged(
                f"{key} has shape {tuple(found.shape)}, and its metadata "
                f"calls for {tuple(tensor.shape)}"
            )
    tokenizer = read_tokenizer(file) if tokenizer is None else tokenizer
    return Foreign(config, state, GenerationConfig.from_model_config(config), tokenizer)


def generation_config_of(source: str, config: Any, options: dict[str, Any]) -> Any:
    if find_file(source, "generation_config.json", options):
        return GenerationConfig.from_pretrained(source, **hub_options(options))
    return GenerationConfig.from_model_config(config)


def read_foreign(
    source: Location,
    settings: dict[str, Any],
    options: dict[str, Any],
    tokenizer: Any,
    build_empty: BuildEmpty,
) -> Foreign:
    """`settings` come from `stored_quantization`; `options` are those of `from_pretrained`."""
    method, name = settings.get("quant_method"), os.fspath(source)
    if method == "gguf":
        return _read_gguf(source, options, tokenizer, build_empty)
    if method != "bigdl":
        check_settings(settings, name)
    trusted = options.get("trust_remote_code")
    config = copy.deepcopy(options.get("config")) or AutoConfig.from_pretrained(
        source, trust_remote_code=trusted, **hub_options(options)
    )
    for key in [
        key for key in vars(config) if key == "quantization_config" or key.startswith("bigdl_")
    ]:
        delattr(config, key)
    tensors = read_checkpoint(name, options)
    if method == "bigdl":
        state = read_bigdl(tensors, settings["format"], build_empty(config), name)
    else:
        state = read_quantized(tensors, settings, name)
    return Foreign(config, state, generation_config_of(name, config, options), tokenizer)
