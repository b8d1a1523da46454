"""A chat on disk: one safetensors file. docs/formats.md describes it."""

import copy
import json
import os
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from ..generation.runtime import LanguageModel
from ..nn.batch_view import BatchView
from ..nn.cache import PagedLayer, PagedOnFirstUse
from ..nn.stock_state import StockState, holds_nothing
from ..replies.fingerprint import Fingerprint, checksums, digest, fingerprint
from ..replies.prefix_cache import ChatCache, check_same_model
from ..state.stored import Tensors, restore_state, store_state
from .history import to_messages

VERSION = 2
_KEY = "lowbit_llm.chat"
_STATE = ("history", "options", "when_full")
_LONGEST_HEADER = 100_000_000  # safetensors' limit
_DAMAGE = SafetensorError, AttributeError, KeyError, TypeError, ValueError, RecursionError


def _record_checksum(record: dict[str, Any]) -> str:
    return digest(json.dumps([record[key] for key in ("version", *_STATE, "fingerprint")]))


def _cache_checksum(layout: dict[str, Any], tensors: Tensors) -> str:
    """Covers the layout, and the name, type, shape and bytes of every tensor in the file."""
    names = sorted(tensors)
    kinds = [(name, tensors[name].dtype, tuple(tensors[name].shape)) for name in names]
    return digest([layout, kinds, checksums(tensors[name].cpu() for name in names)])


def _stored_cache(cache: ChatCache) -> tuple[dict[str, Any], Tensors]:
    """Its layout, which is JSON, and its tensors. `_restored_cache` is the inverse."""
    tokens = len(cache.token_ids)
    tensors, states = {"token_ids": torch.tensor(cache.token_ids)}, {}
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, BatchView):
            if layer.index == 0:
                row = copy.deepcopy(layer.batch.rows[0])
                row.rewind(tokens)  # an interrupted step may have gone further
                states[str(index)] = store_state(row, str(index), tensors)
        elif not holds_nothing(layer):
            tensors[f"{index}.keys"] = layer.keys[:, :, :tokens].contiguous()
            tensors[f"{index}.values"] = layer.values[:, :, :tokens].contiguous()
    return {"states": states, "past_rope_boundary": cache.state.is_past_rope_boundary}, tensors


def _restored_cache(cache: ChatCache, layout: dict[str, Any], tensors: Tensors) -> ChatCache:
    tokens = tensors["token_ids"].tolist()
    for index, layer in enumerate(cache.layers):
        if record := layout["states"].get(str(index)):
            if isinstance(layer, PagedOnFirstUse):
                layer = cache.layers[index] = PagedLayer.alone(*record["page_shapes"][0][1:])
            layer.batch.require_batch(1)
            restore_state(layer.batch.rows[0], record, tensors)
            tokens = tokens[: record["length"]]
        elif not isinstance(layer, BatchView) and not holds_nothing(layer):
            layer.update(tensors[f"{index}.keys"], tensors[f"{index}.values"])
    cache.state.tokens, cache.state.is_past_rope_boundary = tokens, layout["past_rope_boundary"]
    return cache


def save_chat(
    path: Path, state: dict[str, Any], model: LanguageModel, cache: ChatCache | None
) -> None:
    identity = fingerprint(model)
    record = {"version": VERSION, **state, "fingerprint": identity._asdict(), "cache": None}
    tensors: Tensors = {}
    if (
        cache is not None
        and cache.fingerprint == identity
        and cache.token_ids
        and not (isinstance(cache.state, StockState) and cache.state.is_recurrent)
    ):
        layout, tensors = _stored_cache(cache)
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


def _read_record(path: Path) -> dict[str, Any]:
    """safetensors refuses a file that is damaged anywhere, so the record is found without it."""
    with path.open("rb") as file:
        length = min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER)
        header = file.read(length).decode(errors="replace")
    key = re.search(rf'"{re.escape(_KEY)}"\s*:\s*', header)
    if key is None:
        raise ValueError("it has no record of a chat")
    record: dict[str, Any] = json.loads(json.JSONDecoder().raw_decode(header, key.end())[0])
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
    record["fingerprint"] = Fingerprint(**record["fingerprint"])
    return record


def _read_cache(path: Path, stored: dict[str, Any], empty: ChatCache) -> ChatCache:
    # Read and not mapped, so that nothing that happens to the file later can reach the chat.
    tensors = load_file(path, backend="pread")
    if stored["checksum"] != _cache_checksum(stored["layout"], tensors):
        raise ValueError("it does not match its checksum")
    return _restored_cache(empty, stored["layout"], tensors)


def load_chat(
    path: Path, model: LanguageModel, history_only: bool
) -> tuple[dict[str, Any], ChatCache | None]:
    """The state that `save_chat` was given, and the cache if it can be trusted."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no saved chat at {path}.")
    try:
        record = _read_record(path)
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

    saved, current = record["fingerprint"], fingerprint(model)
    check_same_model(saved, current, f"To go on with {path} here, pass history_only=True.")
    # The cache of version 1 has no checksum, and is from an older release's kernels.
    if saved != current or record["version"] == 1:
        return state, ChatCache(model, saved)  # so that the next turn says why it reuses nothing
    try:
        stored = record["cache"]
        return state, None if stored is None else _read_cache(path, stored, ChatCache(model, saved))
    except _DAMAGE as error:
        warnings.warn(
            f"The cache in {path} is damaged ({error!r}) and was dropped. The history is whole, "
            "and the next turn reads it again.",
            stacklevel=3,
        )
        return state, None
