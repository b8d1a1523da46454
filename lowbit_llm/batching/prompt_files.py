"""The folder of the prompt cache: private, checked files within a size limit.

Several processes may use it. Writers take a lock; readers need none, since a file appears whole by
a rename. Nothing is flushed: what a power cut tears fails its checksum.
"""

import json
import logging
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from ..replies.stored_cache import checksum_of
from ..state.stored import Tensors
from .background import in_background

logger = logging.getLogger("lowbit_llm.batching")

VERSION = 1
DAMAGE = (
    SafetensorError,
    OSError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
    RecursionError,
)
_KEY = "lowbit_llm.prompt_cache"
_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{32}\.(prompt|pages)")
_MOST_PENDING = 16  # writes, each of which keeps its cache in memory
_PATIENCE_SECONDS = 60
_HEADER_BYTES_PER_TENSOR = 128

Contents = tuple[dict[str, Any], Tensors]


def _most_bytes(contents: Contents) -> int:
    record, tensors = contents
    data = sum(tensor.nbytes + _HEADER_BYTES_PER_TENSOR for tensor in tensors.values())
    return data + 2 * len(json.dumps(record)) + 512


class PromptFiles:
    def __init__(self, folder: Path, limit: int) -> None:
        """The files go into a subfolder, which can be made private whatever `folder` is."""
        self.folder, self.limit = folder.absolute() / "prompts", limit
        self._pending: set[Future[None]] = set()
        self._turn = threading.Lock()
        self._has_warned = False
        try:
            self._make_folder()
            with self._lock():
                self._make_room(0, ())
        except OSError as error:
            raise OSError(
                f"Cannot keep the prompt cache in {folder}: {error}. Choose another folder."
            ) from None

    def _make_folder(self) -> None:
        self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.folder.mkdir(0o700, exist_ok=True)
        if hasattr(os, "getuid") and self.folder.lstat().st_uid != os.getuid():
            raise PermissionError(f"{self.folder} belongs to another user")
        self.folder.chmod(0o700)

    def _lock(self) -> FileLock:
        return FileLock(self.folder / "lock", _PATIENCE_SECONDS, mode=0o600)

    def names(self) -> list[str]:
        with suppress(OSError):  # the user may clear the cache at any time
            return [name for name in os.listdir(self.folder) if _NAME.fullmatch(name)]
        return []

    def read(self, name: str, only: Sequence[str] | None = None) -> Contents:
        """Raises one of DAMAGE. A read of `only` some tensors cannot be checked."""
        # Read and not mapped, so that nothing that happens to the file later can reach a reply.
        with safe_open(self.folder / name, "pt", backend="pread") as file:
            record = json.loads(file.metadata()[_KEY])
            tensors = {key: file.get_tensor(key) for key in only or file.keys()}
        if (record["version"], record["name"]) != (VERSION, name):
            raise ValueError("its name or version is wrong")
        if only is None and record.pop("checksum") != checksum_of(record, tensors):
            raise ValueError("it does not match its checksum")
        return record, tensors

    def drop(self, name: str, damage: Exception | None = None) -> None:
        with suppress(OSError):
            (self.folder / name).unlink()
            if damage is not None:
                message = "Dropped the damaged file %s (%.200r). Its prompt is read again."
                logger.warning(message, self.folder / name, damage)

    def touch(self, names: Sequence[str]) -> None:
        """Marks them as used. Of these, the last will be evicted first."""
        now = time.time_ns()
        for place, name in enumerate(names):
            with suppress(OSError):
                os.utime(self.folder / name, ns=(now, now - 1000 * place))

    def _make_room(self, nbytes: int, kept: Collection[str]) -> bool:
        """Needs the lock. Evicts the least recently used files, unless that would not suffice."""
        shutil.rmtree(self.folder / "writing", ignore_errors=True)  # a killed writer's
        found = {}
        for name in self.names():
            with suppress(FileNotFoundError):
                found[name] = (self.folder / name).stat()
        if nbytes + sum(found[name].st_size for name in kept if name in found) > self.limit:
            return False
        excess = nbytes + sum(each.st_size for each in found.values()) - self.limit
        for name in sorted(found.keys() - kept, key=lambda name: found[name].st_mtime_ns):
            if excess > 0:
                self.drop(name)
                excess -= found[name].st_size
        return True

    def write(self, files: dict[str, Contents]) -> None:
        """Those that are not there yet, in order. Call it within `write_later`."""
        new = {name: each for name, each in files.items() if not (self.folder / name).exists()}
        if not self._make_room(sum(map(_most_bytes, new.values())), files.keys()):
            needed = sum(map(_most_bytes, files.values()))
            raise OSError(f"it needs {needed:,} bytes, and the size limit is {self.limit:,}")
        (staging := self.folder / "writing").mkdir(0o700)
        try:
            for name, (record, tensors) in new.items():
                record = record | {"version": VERSION, "name": name}
                record["checksum"] = checksum_of(record, tensors)
                save_file(tensors, staging / name, {_KEY: json.dumps(record)})
                (staging / name).chmod(0o600)
                os.replace(staging / name, self.folder / name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        self.touch(list(files))

    def write_later(self, work: Callable[[], None]) -> None:
        """Runs it in the background, under the lock. A failure costs only what it would save."""

        def run() -> None:
            with self._turn:
                try:
                    self._make_folder()
                    with self._lock():
                        work()
                    self._has_warned = False
                except Exception as error:
                    self._warn(error)

        self._pending = {each for each in self._pending if not each.done()}
        if len(self._pending) < _MOST_PENDING:
            self._pending.add(in_background(run))
        else:
            self._warn("the disk does not keep up")

    def _warn(self, reason: object) -> None:
        if not self._has_warned:
            logger.warning("A prompt was not saved to %s: %s.", self.folder, reason)
        self._has_warned = True

    def finish_writing(self) -> None:
        wait(set(self._pending), _PATIENCE_SECONDS)
