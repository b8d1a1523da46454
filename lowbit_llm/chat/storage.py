"""A chat on disk: one safetensors file. docs/formats.md describes it."""

import io
import json
import os
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from ..generation.mtp_cache import restore_mtp_cache
from ..generation.runtime import LanguageModel
from ..replies.fingerprint import Fingerprint, digest, fingerprint
from ..replies.prefix_cache import ChatCache, check_same_model
from ..replies.stored_cache import can_store, checksum_of, restore_cache, store_cache
from ..state.stored import Tensors
from .history import Message, image_parts, image_sources, to_messages
from .image_store import image_store_of
from .pictures import label_of, read_picture, read_pictures

VERSION = 3
_KEY = "lowbit_llm.chat"
_PICTURE = "image."  # followed by a digest, it is the name of a PNG file's tensor
_STATE = ("history", "options", "when_full")
_LONGEST_HEADER = 100_000_000  # safetensors' limit
_DAMAGE = SafetensorError, AttributeError, KeyError, TypeError, ValueError, RecursionError


def _record_checksum(record: dict[str, Any]) -> str:
    return digest(json.dumps([record[key] for key in ("version", *_STATE, "fingerprint")]))


def _cache_checksum(layout: dict[str, Any], tensors: Tensors) -> str:
    """The pictures have their own."""
    return checksum_of(layout, {n: t for n, t in tensors.items() if not n.startswith(_PICTURE)})


def _take_pictures(history: list[Message]) -> Tensors:
    """Leaves each picture's digest in its place."""
    read_pictures(history)
    tensors: Tensors = {}
    for _, part in image_parts(history):
        picture, part["image"] = part["image"], label_of(part["image"]).digest
        if _PICTURE + part["image"] not in tensors:
            picture.save(file := io.BytesIO(), "PNG", compress_level=1)
            # The widest type comes first in the file, where a cut in the cache does not reach it.
            padded = bytearray(file.getvalue() + bytes(-file.tell() % 8))
            tensors[_PICTURE + part["image"]] = torch.frombuffer(padded, dtype=torch.int64)
    return tensors


def save_chat(
    path: Path, state: dict[str, Any], model: LanguageModel, cache: ChatCache | None
) -> None:
    """`state` must have a copy of the history, which is changed."""
    identity, tensors = fingerprint(model, is_for_a_file=True), _take_pictures(state["history"])
    record = {"version": VERSION, **state, "fingerprint": identity._asdict(), "cache": None}
    if cache is not None and cache.fingerprint == identity and cache.token_ids and can_store(cache):
        layout, cached = store_cache(cache)
        tensors |= cached
        record["cache"] = {"layout": layout, "checksum": _cache_checksum(layout, tensors)}
    try:
        metadata = {_KEY: json.dumps(record | {"checksum": _record_checksum(record)})}
    except TypeError as error:
        raise TypeError(
            f"The chat's history and options must be JSON to be saved ({error}). Pass objects "
            "such as logits processors to send() instead of to Chat()."
        ) from None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".lowbit-writing-", dir=path.parent) as staging:
            staged = Path(staging, "chat")
            save_file(tensors, staged, metadata)
            with staged.open("rb+") as file:
                os.fsync(file.fileno())
            os.replace(staged, path)
    except (OSError, SafetensorError) as error:
        raise OSError(
            f"Could not save the chat to {path}: {error}. Free some space or choose another "
            "file; an earlier save there is unchanged."
        ) from error


def _header_entry(header: str, name: str) -> Any:
    key = re.search(rf'"{re.escape(name)}"\s*:\s*', header)
    if key is None:
        raise ValueError(f"it has no {name!r:.100}")
    return json.JSONDecoder().raw_decode(header, key.end())[0]


def _put_pictures(history: list[Message], header: str, file: BinaryIO) -> None:
    """The inverse of `_take_pictures`. `file` stands at the end of the header."""
    first, size, pictures = file.tell(), os.fstat(file.fileno()).st_size, dict[str, Any]()
    for _, part in image_parts(history):
        if (name := part["image"]) not in pictures:
            start, end = _header_entry(header, _PICTURE + name)["data_offsets"]
            if not 0 <= start < end <= size - first:
                raise ValueError("an image is cut off")
            file.seek(first + start)
            pictures[name] = read_picture(file.read(end - start), ["PNG"])
            if label_of(pictures[name]).digest != name:
                raise ValueError("an image does not match its checksum")
        part["image"] = pictures[name]


def _disarm_images(history: list[Message], path: Path) -> None:
    """Before version 3 a history could name a file or URL, which the next turn would now open."""
    for index, part in image_parts(history):
        part["unsaved"] = {key: part.pop(key) for key in image_sources(part)}
        warnings.warn(f"{path} lacks the image of history[{index}]. Put it in again.", stacklevel=2)


def _read_record(path: Path, file: BinaryIO) -> dict[str, Any]:
    """safetensors refuses a file that is damaged anywhere, so the history is read without it."""
    length = min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER)
    header = file.read(length).decode(errors="replace")
    record: dict[str, Any] = json.loads(_header_entry(header, _KEY))
    if type(record["version"]) is not int or record["version"] < 1:
        raise ValueError("it has no version")
    if record["version"] > VERSION:
        return record
    is_sealed = record["version"] > 1 or "checksum" in record
    if is_sealed and record["checksum"] != _record_checksum(record):
        raise ValueError("its history or settings do not match their checksum")
    if not isinstance(record["options"], dict) or record["when_full"] not in ("error", "drop"):
        raise ValueError("its settings are malformed")
    record["history"] = to_messages(record["history"])
    if record["version"] < 3:
        _disarm_images(record["history"], path)
    else:
        _put_pictures(record["history"], header, file)
    record["fingerprint"] = Fingerprint(**record["fingerprint"])
    return record


def _read_cache(
    path: Path, stored: dict[str, Any], model: LanguageModel, identity: Fingerprint
) -> ChatCache:
    # Read and not mapped, so that nothing that happens to the file later can reach the chat.
    tensors = load_file(path, backend="pread")
    if stored["checksum"] != _cache_checksum(stored["layout"], tensors):
        raise ValueError("it does not match its checksum")
    cache = restore_cache(ChatCache(model, identity), stored["layout"], tensors)
    restore_mtp_cache(cache, model, stored["layout"].get("mtp"), tensors)
    store = image_store_of(model)
    store.follow_model(identity)
    for _, image in cache.images.placed:
        store.keep(image)
    return cache


def load_chat(
    path: Path, model: LanguageModel, history_only: bool
) -> tuple[dict[str, Any], ChatCache | None]:
    """The state that `save_chat` was given, and the cache if it can be trusted."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no saved chat at {path}.")
    try:
        with path.open("rb") as file:
            record = _read_record(path, file)
    except _DAMAGE as error:
        raise ValueError(
            f"{path} is damaged or is not a saved chat ({error!r}). Load another copy of it."
        ) from None
    if record["version"] > VERSION:
        raise ValueError(
            f"{path} has chat format version {record['version']}. Upgrade lowbit_llm to read it."
        )
    state = {key: record[key] for key in _STATE}
    if history_only:
        return state, None

    saved, current = record["fingerprint"], fingerprint(model, is_for_a_file=True)
    check_same_model(saved, current, f"To go on with {path} here, pass history_only=True.")
    # The cache of version 1 has no checksum, and is from an older release's kernels.
    if saved != current or record["version"] == 1:
        return state, ChatCache(model, saved)  # so that the next turn says why it reuses nothing
    try:
        stored = record["cache"]
        return state, None if stored is None else _read_cache(path, stored, model, saved)
    except _DAMAGE as error:
        warnings.warn(
            f"The cache in {path} is damaged ({error!r}) and was dropped. The history is whole, "
            "and the next turn reads it again.",
            stacklevel=3,
        )
        return state, None
