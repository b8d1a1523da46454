"""Saves a low-bit model, with everything that it needs, as one atomic step."""

import errno
import inspect
import os
import shutil
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import PreTrainedModel

from ..kernels.memory import cache_in_huge_pages, is_paged
from ..nn.extend import drop_transients
from ..nn.mapped_table import mapped_tables
from ..nn.wrappers import has_adapters, unwrapped
from ..private_names import has_loaded_adapter, set_loaded_adapter
from .atomic import replacing_files
from .destination import check_adapter_destination, check_destination, superseded_files
from .model_card import write_model_card
from .origin import Origin
from .spill import evicting_once_saved, spilled_parameters
from .structure import require_described_by_config, untie_if_apart
from .tables import TABLE_FILE_MARK, write_tables

_SHARD_SIZE, _LEAST_SHARD_BYTES = "5GB", 256 << 20
_LOCKS_MAPPED_FILES = sys.platform == "win32"
_OPTIONS = inspect.signature(PreTrainedModel.save_pretrained).parameters.keys()
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _leave_files(model: Any) -> None:
    """Copies the tensors into memory, and lets go of everything that points to the old ones."""
    if any(table.is_in_files for table in mapped_tables(model).values()):
        raise ValueError(
            "This model reads its n-gram table from that folder, and Windows cannot replace a "
            "file that is in use. Save to another folder."
        )
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()
        vars(tensor).pop("_lowbit_memo", None)
    for module in model.modules():
        drop_transients(module)


def save_preprocessors(origin: Origin, folder: Path) -> bool:
    """Returns whether all that the origin has could be loaded."""
    failures = {}
    for kind in ("processor", "tokenizer"):
        try:
            preprocessor = getattr(origin, kind)
        except (OSError, ValueError, ImportError) as error:
            # Many processors need torchvision, which someone who only converts may not have.
            lacks_package = isinstance(error, ImportError) or "torchvision" in str(error)
            files = origin.processor_files() if kind == "processor" and lacks_package else {}
            for name, content in files.items():
                (folder / name).write_bytes(content)
            if not files:
                failures[kind] = str(error)
            continue
        if preprocessor is not None:
            preprocessor.save_pretrained(folder)
        elif kind == "tokenizer" and not origin.has_copies and origin.is_lost:
            failures[kind] = f"{origin.name} is gone. Add it with tokenizer.save_pretrained."
    for kind, reason in failures.items():
        warnings.warn(f"The model is saved without its {kind}: {reason}", stacklevel=4)
    return not failures


def _check_options(model: Any, options: dict[str, Any]) -> None:
    if options.get("push_to_hub"):
        raise ValueError("Save first and then call model.push_to_hub(repository).")
    if options.pop("safe_serialization", True) is False:
        raise ValueError(
            "Low-bit models are saved as safetensors. Remove safe_serialization=False."
        )
    ignored = options.keys() - _OPTIONS
    # transformers drops a quantized model's `state_dict` argument. Trainer passes the model's own.
    if (given := options.get("state_dict")) is not None and _addresses(given) != _addresses(
        model.state_dict()
    ):
        ignored.add("state_dict")
    if ignored:
        warnings.warn(f"Saving a low-bit model ignores {', '.join(sorted(ignored))}.", stacklevel=4)


def _addresses(state: dict[str, Any]) -> dict[str, int]:
    return {name: tensor.data_ptr() for name, tensor in state.items()}


def _failure(model: Any, folder: Path, error: Exception) -> OSError:
    remedy = "Choose a folder that you can write to"
    if any(os.strerror(code) in str(error) for code in _NO_ROOM):
        free = f"{shutil.disk_usage(folder).free / 1e9:.1f} GB" if folder.is_dir() else "nothing"
        size = model.get_memory_footprint() + sum(t.nbytes for t in mapped_tables(model).values())
        remedy = (
            f"The model needs {size / 1e9:.1f} GB of disk space and {free} is free. "
            "Free some space or choose another folder"
        )
    return OSError(f"Could not save to {folder}: {error}. {remedy}; an earlier save there is kept.")


def _shard_size(model: Any) -> int | str:
    """A shard is in memory while it is written, so a spilled model's holds about one layer."""
    sizes = [parameter.nbytes for parameter in spilled_parameters(model)]
    return max(_LEAST_SHARD_BYTES, 2 * max(sizes)) if sizes else _SHARD_SIZE


def save_checkpoint(
    model: Any,
    origin: Origin,
    save_pretrained: Callable[..., None],
    folder: Path,
    options: dict[str, Any],
    adapter_alone: bool,
) -> None:
    """`save_pretrained` writes the model into a folder, and takes the options.

    Of a model with an adapter from `load_adapter`, it writes only the adapter. Unless
    `adapter_alone`, the model is written beside that, and a load then applies it.
    """
    has_adapter = has_loaded_adapter(model)
    adapter_alone = adapter_alone and has_adapter
    if has_adapters(model) and not has_adapter and getattr(model, "peft_config", None):
        raise ValueError(
            "This model is inside a PeftModel, whose adapters a low-bit save cannot hold. Save "
            "them with the PeftModel's save_pretrained, or fold them in first with "
            "lowbit_llm.merge_adapter(model)."
        )
    _check_options(model, options)
    if adapter_alone:
        check_adapter_destination(folder, origin.is_in(folder))
    else:
        check_destination(folder, with_adapter=has_adapter)
        with unwrapped(model):
            untie_if_apart(model)
            require_described_by_config(model)
    options.setdefault("max_shard_size", _shard_size(model))
    if _LOCKS_MAPPED_FILES and origin.is_in(folder):
        _leave_files(model)

    def superseded(staging: Path) -> list[str]:
        # What failed to load from this very folder is still the model's own.
        keep = not is_complete and origin.is_in(folder)
        return superseded_files(folder, staging, options.get("variant"), keep)

    try:
        with replacing_files(folder, superseded) as staging:
            if has_adapter:
                with unwrapped(model, adapters=False):
                    save_pretrained(staging, **options)
            if not adapter_alone:
                _save_without_adapters(model, lambda: save_pretrained(staging, **options))
                write_model_card(model, staging, folder)
                with unwrapped(model):
                    if tables := mapped_tables(model):
                        write_tables(tables, staging, options.get("variant"))
            is_complete = save_preprocessors(origin, staging)
    except Exception as error:
        # tokenizers reports a failed write as a bare Exception.
        if not isinstance(error, OSError | SafetensorError) and "os error" not in str(error):
            raise
        raise _failure(model, folder, error) from error
    if any(map(is_paged, model.parameters())):
        return
    for file in folder.glob("model*.safetensors"):
        if TABLE_FILE_MARK not in file.name:
            cache_in_huge_pages(file, is_cached=True)


def _save_without_adapters(model: Any, save: Callable[[], None]) -> None:
    had_adapter = has_loaded_adapter(model)
    set_loaded_adapter(model, False)
    try:
        with unwrapped(model), evicting_once_saved(model):
            save()
    finally:
        set_loaded_adapter(model, had_adapter)
