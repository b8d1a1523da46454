"""A chat on disk: one safetensors file. docs/formats.md describes it."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from ..kernels.pages import Pages, PageShape
from ..kernels.structs import PAGE_TOKENS
from ..nn.cache import PagedLayer, PagedOnFirstUse, holds_every_token
from ..nn.kv_store import KVStore
from .fingerprint import Fingerprint, fingerprint
from .prefix_cache import ChatCache, check_same_model

VERSION = 1
_KEY = "lowbit_llm.chat"


def _cache_tensors(cache: ChatCache) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    tokens = len(cache.token_ids)
    tensors, shapes = {"token_ids": torch.tensor(cache.token_ids)}, {}
    for index, layer in enumerate(cache.layers):
        if not isinstance(layer, PagedLayer):
            tensors[f"{index}.keys"] = layer.keys[:, :, :tokens].contiguous()
            tensors[f"{index}.values"] = layer.values[:, :, :tokens].contiguous()
        elif layer.index == 0:
            shape = shapes[str(index)] = layer.store.shape
            pages = layer.store.rows[0].pages[: -(-tokens // PAGE_TOKENS)]
            # The rest of the last page may still hold a turn that was undone.
            pages[-1] = pages[-1].clone()
            for field in shape.fields(pages[-1]):
                field[:, :, (tokens - 1) % PAGE_TOKENS + 1 :] = 0
            tensors |= {f"{index}.page.{number}": page for number, page in enumerate(pages)}
    return tensors, shapes


def save_chat(path: Path, state: dict[str, Any], model: Any, cache: ChatCache | None) -> None:
    record = {"version": VERSION, **state, "fingerprint": fingerprint(model)._asdict()}
    tensors: dict[str, torch.Tensor] = {}
    if cache is not None and cache.token_ids and holds_every_token(cache):
        tensors, record["page_shapes"] = _cache_tensors(cache)
        record["fingerprint"] = cache.fingerprint._asdict()
        record["past_rope_boundary"] = cache.past_rope_boundary
    try:
        metadata = {_KEY: json.dumps(record)}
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


def _restore_cache(file: Any, record: dict[str, Any], cache: ChatCache) -> None:
    token_ids = file.get_tensor("token_ids").tolist()
    for index, layer in enumerate(cache.layers):
        if str(index) in record["page_shapes"]:
            shape = PageShape(*record["page_shapes"][str(index)])
            if isinstance(layer, PagedOnFirstUse):
                layer = cache.layers[index] = PagedLayer(KVStore(shape), 0)
            numbers = range(-(-len(token_ids) // PAGE_TOKENS))
            pages = [file.get_tensor(f"{index}.page.{number}") for number in numbers]
            layer.store.rows = [Pages(layer.store.shape, pages)]
        if isinstance(layer, PagedLayer):
            layer.slots = len(token_ids)
        else:
            layer.update(file.get_tensor(f"{index}.keys"), file.get_tensor(f"{index}.values"))
    cache.token_ids, cache.past_rope_boundary = token_ids, record["past_rope_boundary"]


def load_chat(
    path: Path, model: Any, history_only: bool
) -> tuple[dict[str, Any], ChatCache | None]:
    """The state that `save_chat` was given, and the cache. Its pages stay mapped from the file."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no saved chat at {path}.")

    def damaged(error: Exception) -> ValueError:
        return ValueError(f"{path} is damaged or is not a saved chat ({error!r}).")

    try:
        file = safe_open(path, "pt")
        record = json.loads(file.metadata()[_KEY])
        version = record["version"]
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise damaged(error) from None
    if version != VERSION:
        raise ValueError(
            f"{path} has chat format version {version}. Upgrade lowbit_llm to read it."
        )
    try:
        state = {key: record[key] for key in ("history", "options", "when_full")}
        saved = Fingerprint(**record["fingerprint"])
    except (KeyError, TypeError) as error:
        raise damaged(error) from None
    if history_only:
        return state, None

    current = fingerprint(model)
    check_same_model(saved, current, f"To go on with {path} here, pass history_only=True.")
    # With other kernels it stays empty, and the next turn says why it reuses nothing.
    cache = ChatCache(model, saved)
    if saved == current and "page_shapes" in record:
        try:
            _restore_cache(file, record, cache)
        except (SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise damaged(error) from None
    return state, cache
