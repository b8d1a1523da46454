"""Where a model may be saved, and which of the files there belong to the save that it replaces."""

import filecmp
import json
import re
import warnings
from pathlib import Path
from typing import Any

from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from .atomic import finish_interrupted_save
from .folder import MTP_FOLDER, PROCESSOR_FILES, TOKENIZER_FILES, VOCABULARY_FILES, files_in
from .tables import TABLE_FILE_MARK

_QUANT_METHOD = "lowbit_llm"

_SHARD = r"(-\d+-of-\d+)?"
_WEIGHTS = re.compile(r"model([.-].+)?\.safetensors")
_OTHERS_WEIGHTS = re.compile(
    r"(pytorch_model|gptq_model|consolidated|tf_model|flax_model|openvino_model|model)([.-].+)?"
    r"\.(safetensors|bin|pth|h5|msgpack|onnx)"
)
_ADAPTER = re.compile(rf"adapter_model{_SHARD}\.(safetensors|bin)(\.index\.json)?")
_SETTINGS = re.compile(r"(generation|quantize|hf_quant|bigdl)_config\.json")
_MTP_FILES = re.compile(
    rf"{MTP_FOLDER}/(config\.json|(joint|model{_SHARD})\.safetensors(\.index\.json)?)"
)


def _config_in(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / CONFIG_NAME).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _holds_our_save(folder: Path) -> bool:
    settings = _config_in(folder).get("quantization_config")
    return isinstance(settings, dict) and settings.get("quant_method") == _QUANT_METHOD


def check_folder(folder: Path) -> None:
    """For any kind of save."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Give a folder to save the model in.")
    if folder.suffix.lower() == ".gguf" and not folder.is_dir():
        raise ValueError(
            f"Cannot write {folder}: a low-bit model saves a folder of safetensors. "
            "Give a folder's name, or write the file with `lowbit-llm export`."
        )
    path = folder.resolve()
    if any(p.name == "snapshots" and p.parent.name.startswith("models--") for p in path.parents):
        raise ValueError(
            f"{folder} is in the hub's cache, where a save would pass for the published model. "
            "Save to another folder."
        )


def check_destination(folder: Path, with_adapter: bool = False) -> None:
    """A model may replace only an earlier low-bit save: anything else cannot be made again."""
    check_folder(folder)
    finish_interrupted_save(folder)
    if not _holds_our_save(folder):
        if weights := files_in(folder, _OTHERS_WEIGHTS):
            raise ValueError(
                f"{folder} holds a model that lowbit_llm did not save ({weights[0]}), and saving "
                "there would destroy it. Choose another folder, or delete that model first."
            )
        if (folder / CONFIG_NAME).exists() and "model_type" not in _config_in(folder):
            raise ValueError(
                f"{folder / CONFIG_NAME} is not a model's config, and saving would replace it. "
                "Choose another folder, or move that file."
            )
    if not with_adapter and (folder / ADAPTER_CONFIG_NAME).exists():
        raise ValueError(
            f"{folder} holds an adapter ({ADAPTER_CONFIG_NAME}), which every load would apply to "
            "this model. Choose another folder, or move the adapter."
        )


def check_adapter_destination(folder: Path, is_source: bool) -> None:
    """For an adapter alone. `is_source` says that its model was loaded from this folder."""
    check_folder(folder)
    finish_interrupted_save(folder)
    if files_in(folder, _OTHERS_WEIGHTS) and not is_source:
        raise ValueError(
            f"{folder} holds another model, to which every load would apply this adapter. Choose "
            "another folder, or save the model with its adapter by save_low_bit."
        )


def _architecture(folder: Path) -> dict[str, Any]:
    incidental = {"quantization_config", "transformers_version"}
    return {key: value for key, value in _config_in(folder).items() if key not in incidental}


def _old_weights(folder: Path, staging: Path, variant: str | None) -> list[str]:
    suffix = re.escape(f".{variant}") if variant else ""
    part = rf"({_SHARD}|{TABLE_FILE_MARK}\d+)"
    own = rf"model{suffix}{part}\.safetensors|model\.safetensors\.index{suffix}\.json"
    old = files_in(folder, re.compile(own))
    others = sorted(set(files_in(folder, _WEIGHTS)) - set(old))
    if others and _architecture(folder) != _architecture(staging):
        raise ValueError(
            f"{folder / others[0]} is a variant of another model, and would not load with this "
            "one's config. Choose another folder."
        )
    return old


def _has_same_weights(folder: Path, staging: Path) -> bool:
    names = files_in(staging, _WEIGHTS)
    return filecmp.cmpfiles(folder, staging, names, shallow=False)[0] == names


def superseded_files(
    folder: Path, staging: Path, variant: str | None, keep_preprocessors: bool
) -> list[str]:
    """Those files of `folder` that must not be read along with the new save in `staging`.

    A tokenizer or processor that the new save lacks stays if it may be this model's: the user put
    it into a folder that had no model, beside the same weights, or beside weights that stay.
    """
    old = files_in(folder, _ADAPTER) if files_in(staging, _ADAPTER) else []
    if (staging / CONFIG_NAME).exists():
        old += _old_weights(folder, staging, variant)
        old += files_in(folder, _SETTINGS, _MTP_FILES) if (folder / CONFIG_NAME).exists() else []
    weights = set(files_in(folder, _WEIGHTS))
    keeps = keep_preprocessors or not weights or not weights <= set(old)
    for kind, marks, *rest in (
        ("tokenizer", TOKENIZER_FILES, VOCABULARY_FILES),
        ("processor", PROCESSOR_FILES),
    ):
        if not files_in(folder, marks):
            continue  # a vocab.txt alone is the user's
        if not files_in(staging, marks):
            if keeps or _has_same_weights(folder, staging):
                continue
            warnings.warn(
                f"This model has no {kind} to save, and the one in {folder} is removed with the "
                f"model that it belonged to. Save this model's with {kind}.save_pretrained.",
                stacklevel=2,
            )
        old += files_in(folder, marks, *rest)
    return old
