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
from .files import read_checkpoint, read_tensors
from .folder import check_source, require_config
from .leftovers import any_of, listed
from .origin import find_file, hub_options
from .quantized.layers import read_quantized
from .quantized.modules import restore_modules
from .quantized.settings import check_settings
from .tables import take_tables

Location = str | os.PathLike[str]
# Builds a config's model on the meta device.
BuildEmpty = Callable[[Any], Any]
# Early quantizers kept their settings in files of their own.
_SETTINGS_FILES = {
    "gptq": "quantize_config.json",
    "awq": "quant_config.json",
    "modelopt": "hf_quant_config.json",
}
_SIGN_OF_ROUNDING = any_of(r"\w*(weight|proj)_scale(_inv)? qweight weight_packed SCB")
_BIGDL_FILE = "bigdl_config.json"
_SETTINGS_KEYS = ("quantization_config", "compression_config")


@dataclass
class Foreign:
    config: Any
    state: dict[str, torch.Tensor]
    generation_config: Any
    tokenizer: Any = None
    gguf_path: str | None = None


def _read_json(source: Location, name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Empty if the folder or repository has no such file."""
    path = find_file(os.fspath(source), name, options)
    try:
        return dict(json.loads(Path(path).read_text("utf-8-sig"))) if path else {}
    except (ValueError, TypeError) as error:
        raise OSError(f"{path} is damaged ({error}). Download or save the model again.") from None


def _settings_in(config: dict[str, Any], source: Location) -> dict[str, Any]:
    owners = (config, config.get("text_config") or {})
    found = (each[key] for each in owners for key in _SETTINGS_KEYS if each.get(key))
    settings: Any = next(found, {})
    if not isinstance(settings, dict):
        raise ValueError(f"The quantization_config of {source} is not a JSON object. Correct it.")
    if settings.keys() & {"load_in_4bit", "load_in_8bit"}:
        return {"quant_method": "bitsandbytes", **settings}
    if settings and config.get("compression_config") == settings:
        return {"quant_method": "compressed-tensors", **settings}
    return settings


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
    if format := config.get(FORMAT_KEY) or _read_json(source, _BIGDL_FILE, options).get(FORMAT_KEY):
        return {"quant_method": "bigdl", "format": format}
    settings = _settings_in(config, source)
    for method, name in _SETTINGS_FILES.items():
        is_due = settings.get("quant_method", method) == method
        if is_due and (own := _read_json(source, name, options)):
            is_another_programs = method == "awq" and "w_bit" not in own  # a common name
            settings = (
                settings if is_another_programs else {"quant_method": method} | own | settings
            )
    if isinstance(settings.get("quantization"), dict):  # as ModelOpt nests them
        settings = settings.pop("quantization") | settings
    return settings


def refuse_stray_scales(source: Location, options: dict[str, Any], model: Any) -> None:
    """For a model that transformers has loaded as a float one, taking any codes for weights."""
    if getattr(model, "is_quantized", False) or model.config.model_type == "chatglm":
        return  # another reader has taken them
    options = options | {"local_files_only": True}
    names = _read_json(source, "model.safetensors.index.json", options).get("weight_map", ())
    if not names and (file := find_file(os.fspath(source), "model.safetensors", options)):
        names = read_tensors([file], "meta")
    endings = {name.rpartition(".")[2] for name in model.state_dict()}
    scales = [name for name in names if _SIGN_OF_ROUNDING.fullmatch(name.rpartition(".")[2])]
    if stray := [name for name in scales if name.rpartition(".")[2] not in endings]:
        raise ValueError(
            f"{source} has {listed(stray)}, but its config.json has no quantization_config. "
            "Restore the checkpoint's own config.json."
        )


def _read_gguf(
    source: Location, options: dict[str, Any], tokenizer: Any, build_empty: BuildEmpty
) -> Foreign:
    from .gguf.config import read_config
    from .gguf.container import local_file, read_gguf
    from .gguf.tokenizer import read_tokenizer, special_token_ids, suppressed_tokens
    from .gguf.weights import read_weights

    name = options.get("gguf_file")
    is_in_folder = name and os.path.isdir(source) and Path(source, name).is_file()
    if name is None or (os.path.isfile(name) and not is_in_folder):
        file = read_gguf(os.fspath(name or source), local_file)
    else:
        file = read_gguf(os.fspath(name), lambda each: find_file(os.fspath(source), each, options))
    config = read_config(file, special_token_ids(file))
    state = read_weights(file, config)
    config = copy.deepcopy(options.get("config")) or config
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
    generation_config = GenerationConfig.from_model_config(config)
    generation_config.suppress_tokens = suppressed_tokens(file)
    return Foreign(config, state, generation_config, tokenizer, os.path.abspath(file.path))


def generation_config_of(source: str, config: Any, options: dict[str, Any]) -> Any:
    if find_file(source, "generation_config.json", options):
        return GenerationConfig.from_pretrained(source, **hub_options(options))
    return GenerationConfig.from_model_config(config)


def _read_files(source: str, settings: dict[str, Any], options: dict[str, Any]) -> Any:
    """AutoGPTQ names its file in its settings."""
    stem = Path(str(settings.get("model_file_base_name") or "model")).name
    if stem != "model" and (path := find_file(source, f"{stem}.safetensors", options)):
        return read_tensors([path], "cpu")
    return read_checkpoint(source, options)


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
    for each in (config, config.get_text_config()):
        for key in [key for key in vars(each) if key in _SETTINGS_KEYS or key.startswith("bigdl_")]:
            delattr(each, key)
    tensors, empty = _read_files(name, settings, options), build_empty(config)
    if method == "bigdl":
        state = read_bigdl(tensors, settings["format"], empty, name)
    else:
        tables = take_tables(tensors, settings, name)
        state = read_quantized(tensors, settings, name) | tables
        restore_modules(state, settings, empty)
    return Foreign(config, state, generation_config_of(name, config, options), tokenizer)
