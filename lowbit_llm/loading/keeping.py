"""`keep_converted=True`: converts a model once, and loads that conversion from then on."""

import hashlib
import os
import shutil
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from filelock import FileLock
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, logging

from .. import __version__
from ..checkpoints.kept import Entry, digest_of, stamps_of, stored_entries
from ..checkpoints.origin import hub_options
from ..generation.runtime import origin_of
from ..private_names import has_loaded_adapter
from ..quantize.config import LowBitConfig

logger = logging.get_logger(__name__)
Options = dict[str, Any]

# These say how a model runs, and change nothing that is saved.
_PLACING = {"device_map", "max_memory", "offload_folder", "tp_plan"}
_RUNNING = {"optimize_model", "kv_cache", "trust_remote_code", "output_loading_info", *_PLACING}
_HUB_SECONDS = 3


def _as_json(name: str, value: Any) -> Any:
    """What stands for an argument in an entry's settings."""
    if isinstance(value, PreTrainedTokenizerBase):
        return digest_of([value.get_vocab(), value.chat_template, value.special_tokens_map])
    if isinstance(value, PreTrainedConfig | LowBitConfig):
        return digest_of(value.to_json_string())
    if name == "calibration" and isinstance(value, str | os.PathLike):
        if not os.path.isfile(value):
            raise ValueError(
                f"With keep_converted, calibration must be a file, and {value} is none."
            )
        return hashlib.sha256(Path(value).read_bytes()).hexdigest()[:12]
    if name == "layer_formats":
        return [list(pair) for pair in value.items()]  # their order counts
    if isinstance(value, str | int | float):
        return value
    try:
        return digest_of(value if "dtype" not in name else str(value))
    except TypeError:
        raise ValueError(
            f"keep_converted cannot tell one {name} from another. Remove one."
        ) from None


def _local_revision(path: Path) -> str:
    """A GGUF file may be one of several shards."""
    files = (
        path.iterdir() if path.is_dir() else path.parent.glob(f"{path.stem[:-15]}*{path.suffix}")
    )
    own = [each for each in files if path.is_dir() or "-of-" in path.name or each == path]
    return digest_of(stamps_of(own, path if path.is_dir() else path.parent))


def _hub_revision(name: str, options: Options) -> str | None:
    """None if the hub does not say, as when it cannot be reached."""
    if not options.get("local_files_only"):
        file = options.get("gguf_file") or CONFIG_NAME
        where = {key: options.get(key) for key in ("subfolder", "revision")}
        with suppress(Exception):  # a load will report whatever else is wrong
            url = huggingface_hub.hf_hub_url(name, file, **where)
            token = options.get("token")
            return huggingface_hub.get_hf_file_metadata(
                url, token, timeout=_HUB_SECONDS
            ).commit_hash
    return None


def at_kept_revision(source: str, options: Options) -> Options:
    """Options with which a hub model's config is read from disk, if a conversion of it is kept.

    Each file of a branch costs a request. One request, in `entry_for`, then finds a newer commit.
    """
    kept = (each.entry.revision for each in stored_entries() if each.entry.source == source)
    if options.get("revision") or os.path.exists(source) or not (commit := next(kept, None)):
        return options
    cached = huggingface_hub.try_to_load_from_cache(
        source, CONFIG_NAME, options.get("cache_dir"), commit
    )
    on_disk = {"revision": commit, "local_files_only": True}
    return options | on_disk if isinstance(cached, str) else options


def entry_for(source: str, auto_class: str, options: Options) -> Entry:
    ignored = _RUNNING | {"cache_dir", "local_files_only", "proxies", "token"}
    given = {n: v for n, v in options.items() if n not in ignored and v not in (None, {}, [])}
    settings = {name: _as_json(name, value) for name, value in given.items()}
    settings |= {"class": auto_class, "release": __version__}
    if os.path.exists(source):
        path = Path(source).resolve()
        inner = path / (options.get("subfolder") or "") if path.is_dir() else path
        return Entry(str(path), _local_revision(inner), settings)
    if revision := _hub_revision(source, options):
        return Entry(source, revision, settings)
    known = (each.entry for each in stored_entries())
    newest = next((e for e in known if (e.source, e.settings) == (source, settings)), None)
    return newest or Entry(source, "unknown", settings)


def _open(load: Callable[..., Any], entry: Entry, source: str, options: Options) -> Any:
    """None if there is no such entry, or if it has been changed or cut short."""
    if not entry.is_whole():
        if entry.folder.exists():
            warnings.warn(
                f"{entry.folder} is damaged, so the model is converted again.", stacklevel=2
            )
        return None
    kept = _RUNNING | {"attn_implementation"}
    loaded = load(entry.folder, **{name: value for name, value in options.items() if name in kept})
    model = loaded[0] if options.get("output_loading_info") else loaded
    model.name_or_path = model.config.name_or_path = source
    return loaded


def _keep(model: Any, entry: Entry) -> bool:
    """An adapter changes by itself, so a model that has one is not kept."""
    if has_loaded_adapter(model) or origin_of(model).has_any((ADAPTER_CONFIG_NAME,)):
        return False
    try:
        if shutil.disk_usage(entry.folder.parent).free < 2 * model.get_memory_footprint():
            raise OSError("the disk is nearly full")
        with entry.writing() as staging:
            model.save_low_bit(staging)
        for old in stored_entries():
            is_outdated = (
                old.entry.revision != entry.revision or old.entry.settings != entry.settings
            )
            alike = old.entry.settings | {"release": __version__} == entry.settings
            if old.entry.source == entry.source and alike and is_outdated:
                old.remove()
    except (OSError, ValueError) as error:
        _warn_not_kept(entry, error)
        return False
    logger.warning(f"The conversion is kept in {entry.folder}. `lowbit-llm rm` removes it.")
    return True


def _warn_not_kept(entry: Entry, error: Exception) -> None:
    warnings.warn(
        f"The conversion could not be kept in {entry.folder.parent} ({error}), so the next start "
        "will convert again. LOWBIT_CACHE names another folder.",
        stacklevel=3,
    )


def load_kept(load: Callable[..., Any], auto_class: str, source: str, options: Options) -> Any:
    """`load` is `from_pretrained`, and `options` are its arguments."""
    entry = entry_for(source, auto_class, options)
    with ExitStack() as stack:
        if not entry.is_whole():
            try:
                entry.folder.parent.mkdir(parents=True, exist_ok=True)
                # Another process that converts this model is waited for.
                stack.enter_context(FileLock(entry.lock_file))
            except OSError as error:
                _warn_not_kept(entry, error)
                return load(source, **options)
        if (loaded := _open(load, entry, source, options)) is not None:
            return loaded
        on_cpu = {name: value for name, value in options.items() if name not in _PLACING}
        if not os.path.exists(source) and entry.revision != "unknown":
            on_cpu |= hub_options({"revision": entry.revision})
        loaded = load(source, **on_cpu)
        is_kept = _keep(loaded[0] if options.get("output_loading_info") else loaded, entry)
    if not options.keys() & _PLACING:
        return loaded
    del loaded
    return _open(load, entry, source, options) if is_kept else load(source, **options)
