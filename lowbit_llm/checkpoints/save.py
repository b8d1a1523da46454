"""Saves a low-bit model, with everything that it needs, as one atomic step."""

import re
import shutil
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from ..kernels.memory import cache_in_huge_pages
from ..nn.extend import Transient
from .atomic import replacing_files
from .origin import Origin

_SHARD_SIZE = "5GB"
_LOCKS_MAPPED_FILES = sys.platform == "win32"


def _leave_files(model: Any) -> None:
    """Copies the tensors into memory, and lets go of everything that points to the old ones."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()
        vars(tensor).pop("_lowbit_memo", None)
    for module in model.modules():
        for kept in vars(module).values():
            if isinstance(kept, Transient):
                kept.value = None


def _save_preprocessors(origin: Origin, folder: Path) -> None:
    for kind in ("processor", "tokenizer"):
        try:
            preprocessor = getattr(origin, kind)
        except (OSError, ValueError, ImportError) as error:
            warnings.warn(f"The model is saved without its {kind}: {error}", stacklevel=4)
            continue
        if preprocessor is not None:
            preprocessor.save_pretrained(folder)


def save_checkpoint(
    model: Any, save_pretrained: Callable[..., None], origin: Origin, folder: Path, **options: Any
) -> None:
    """`save_pretrained` writes the model into a folder, and takes the options."""
    if options.get("push_to_hub"):
        raise ValueError("Save first and then call model.push_to_hub(repository).")
    if options.pop("safe_serialization", True) is False:
        raise ValueError(
            "Low-bit models are saved as safetensors. Remove safe_serialization=False."
        )
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Give a folder to save the model in.")
    options.setdefault("max_shard_size", _SHARD_SIZE)
    variant = re.escape(f".{options['variant']}") if options.get("variant") else ""
    old_weights = (
        rf"model{variant}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{variant}\.json"
    )
    if getattr(model, "_hf_peft_config_loaded", False):
        old_weights = "(?!)"  # only the adapter is written
    if _LOCKS_MAPPED_FILES and Path(origin.name).resolve() == folder.resolve():
        _leave_files(model)
    try:
        with replacing_files(folder, re.compile(old_weights)) as staging:
            save_pretrained(staging, **options)
            _save_preprocessors(origin, staging)
    except Exception as error:
        # tokenizers reports a failed write as a bare Exception.
        if not isinstance(error, OSError | SafetensorError) and "os error" not in str(error):
            raise
        free = f"{shutil.disk_usage(folder).free / 1e9:.1f} GB" if folder.is_dir() else "nothing"
        raise OSError(
            f"Could not save to {folder}: {error}. The model needs "
            f"{model.get_memory_footprint() / 1e9:.1f} GB of disk space and {free} is free. Free "
            "some space or choose another folder; an earlier save there is unchanged."
        ) from error
    for file in folder.glob("model*.safetensors"):
        cache_in_huge_pages(file, is_cached=True)
