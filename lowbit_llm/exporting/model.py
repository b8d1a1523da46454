"""export(): a model as a float folder or as a GGUF file, with any adapter merged into it."""

import copy
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..checkpoints.origin import Origin
from ..generation.runtime import runtime_of
from ..nn.wrappers import has_adapters, wrapped_model
from ..quantize.merge_lora import merge_adapter
from . import llama_cpp
from .float_folder import write_float_folder
from .released_configs import prepare_for_converter

_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}


def check_output(output: Path, dtype: str | None) -> str:
    """Returns the type to write. Nothing that exists is replaced, so no source can be."""
    is_gguf = output.suffix.lower() == ".gguf"
    kinds = ["q8_0", *_DTYPES] if is_gguf else [*_DTYPES]
    if dtype not in (None, *kinds):
        raise ValueError(f"{output} can be written in {', '.join(kinds)}, and not in {dtype}.")
    if os.path.lexists(output) and (is_gguf or not output.is_dir() or any(output.iterdir())):
        raise FileExistsError(f"{output} exists, and export replaces nothing. Choose a new name.")
    return dtype or kinds[0]


def _merged_copy(model: Any) -> Any:
    """Merging gives a packed weight new bytes, and writes into a float one."""
    packed = [each for each in model.parameters() if each.dtype == torch.int8]
    shared = {id(each): nn.Parameter(each.data, requires_grad=False) for each in packed}
    return merge_adapter(copy.deepcopy(model, shared))


@torch.no_grad()
def export(
    model: Any,
    output: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    dtype: str | None = None,
    llama_cpp_folder: str | os.PathLike[str] | None = None,
) -> None:
    """Writes a float folder or, if `output` ends in .gguf, a file for llama.cpp and Ollama.

    Args:
        model: It stays as it is. It may be a PeftModel, or have an adapter from `load_adapter`.
        output: It must not exist, unless it is an empty folder.
        tokenizer: In place of the model's own, such as one with new tokens.
        dtype: "bf16" (a folder's default), "f16", "f32" or, for a file, "q8_0" (its default).
        llama_cpp_folder: A checkout whose converter writes the file. By default pip fetches one.
    """
    path = Path(output).expanduser().absolute()
    kind, is_gguf = check_output(path, dtype), path.suffix.lower() == ".gguf"
    converter = llama_cpp.find_converter(llama_cpp_folder) if is_gguf else None
    model = _merged_copy(model) if has_adapters(model) else wrapped_model(model)
    origin = runtime_of(model).origin or Origin(model.name_or_path)
    origin = origin if tokenizer is None else origin.with_tokenizer(tokenizer)
    if is_gguf and origin.tokenizer is None:
        raise ValueError("A GGUF file needs a tokenizer, and this model has none. Pass tokenizer=.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".lowbit-export-", dir=path.parent) as scratch:
        # The converter takes the model's name from the folder's, and llama.cpp knows Phi-3 by it.
        (written := Path(scratch, Path(model.name_or_path).stem or "model")).mkdir()
        write_float_folder(model, origin, written, _DTYPES.get(kind, torch.bfloat16))
        if converter is not None:
            folder, written = written, written / path.name
            llama_cpp.convert(converter, folder, written, kind, *prepare_for_converter(folder))
        check_output(path, dtype)
        written.replace(path)
