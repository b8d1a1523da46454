"""The tensors of a checkpoint, as views of its files."""

import errno
import json
import os
from pathlib import Path
from typing import Any

import torch
from transformers.modeling_utils import load_state_dict

from .origin import find_file


def is_out_of_memory(error: Exception) -> bool:
    signs = os.strerror(errno.ENOMEM), "allocate memory"
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def _explained(file: str, start: bytes, error: Exception) -> Exception:
    """safetensors and torch raise the same few types whatever the cause, so their words tell."""
    said = str(error)
    if is_out_of_memory(error):
        return MemoryError(
            f"There is not enough memory or address space to open {file} ({said or 'no memory'}). "
            "Free some, or raise the process's limit (ulimit -v)."
        )
    if start.startswith(b"version https://git-lfs"):
        return OSError(f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull` there.")
    if "Unsupported global" in said:
        return OSError(
            f"{file} holds pickled objects besides tensors, and loading those could run code. "
            "Use a safetensors copy of the model."
        )
    if "unknown dtype" in said or "unknown variant" in said:
        return OSError(
            f"{file} has a tensor type that is newer than this installation ({said}). "
            "Upgrade safetensors and transformers."
        )
    return OSError(f"{file} is truncated or damaged ({said}). Download or save the model again.")


def read_tensors(files: list[str], device: str) -> dict[str, torch.Tensor]:
    """Maps the files or, on the meta device, reads their shapes.

    transformers' own errors would not name a damaged file.
    """
    tensors = {}
    for file in files:
        # safetensors calls every file that it cannot open missing.
        with open(file, "rb") as opened:
            start = opened.read(64)
        try:
            tensors.update(load_state_dict(file, map_location=device))
        except Exception as error:
            raise _explained(file, start, error) from error
    return tensors


def _shards(source: str, index: str, options: dict[str, Any]) -> list[str]:
    try:
        names = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
        files = {name: find_file(source, name, options) for name in names}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise OSError(f"{index} is damaged ({error!r}). Download the model again.") from None
    if missing := [name for name, file in files.items() if file is None]:
        raise OSError(f"{source} lacks {missing[0]}. Download the model again.")
    return [file for file in files.values() if file]


def read_checkpoint(source: str, options: dict[str, Any]) -> dict[str, torch.Tensor]:
    """`options` are those of `from_pretrained`. Pickles are read with `weights_only`."""
    names = {True: "model.safetensors", False: "pytorch_model.bin"}
    wanted = options.get("use_safetensors")
    for name in names.values() if wanted is None else [names[bool(wanted)]]:
        if single := find_file(source, name, options):
            return read_tensors([single], "cpu")
        if index := find_file(source, f"{name}.index.json", options):
            return read_tensors(_shards(source, index, options), "cpu")
    raise OSError(
        f"{source} has neither model.safetensors nor pytorch_model.bin, nor their shards."
    )
