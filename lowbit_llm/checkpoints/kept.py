"""Conversions that are kept on disk, so that a model is converted only once. It imports no torch.

An entry is a saved model's folder with a record. It gets its name only when it is whole.
"""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

VERSION = 1
_RECORD = "lowbit_kept.json"
_ENTRY_NAME = re.compile(r".+-[0-9a-f]{12}")
_UNFINISHED = ".writing-"


def cache_folder() -> Path:
    given = os.environ.get("LOWBIT_CACHE")
    return (
        Path(given).expanduser().absolute() if given else platformdirs.user_cache_path("lowbit_llm")
    )


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def stamps_of(files: list[Path], root: Path) -> dict[str, list[int]]:
    """Each file's size and time of writing, which any change to it alters."""
    stats = {file.relative_to(root).as_posix(): file.stat() for file in files if file.is_file()}
    return {name: [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()}


@dataclass(frozen=True)
class Entry:
    source: str  # a hub name, or an absolute path
    revision: str  # a commit, or a digest of the source's files
    settings: dict[str, Any]

    @property
    def id(self) -> str:
        return digest_of([VERSION, self.source, self.revision, self.settings])

    @property
    def folder(self) -> Path:
        name = re.sub(r"[^\w.-]", "_", Path(self.source).name, flags=re.ASCII).lstrip(".")
        return cache_folder() / "models" / f"{name[:60] or 'model'}-{self.id}"

    def is_whole(self) -> bool:
        files = _record_in(self.folder).get("files")
        return bool(files) and files == stamps_of(
            [self.folder / n for n in files or ()], self.folder
        )

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yields where to save. The caller holds `lock_file`."""
        parent, prefix = self.folder.parent, f"{_UNFINISHED}{self.id}-"
        for abandoned in parent.glob(f"{prefix}*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        staging = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        try:
            yield staging
            files = stamps_of(list(staging.rglob("*")), staging)
            record = {"version": VERSION, **vars(self), "files": files}
            (staging / _RECORD).write_text(json.dumps(record), "utf-8")
            shutil.rmtree(self.folder, ignore_errors=True)
            staging.rename(self.folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    @property
    def lock_file(self) -> Path:
        return cache_folder() / "locks" / self.id


def _record_in(folder: Path) -> dict[str, Any]:
    """Empty unless it is one of ours, and readable."""
    with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        record: dict[str, Any] = json.loads((folder / _RECORD).read_bytes())
        kinds = {"source": str, "revision": str, "settings": dict, "files": dict}
        if record["version"] == VERSION and all(type(record[k]) is t for k, t in kinds.items()):
            return record
    return {}


@dataclass(frozen=True)
class Stored:
    folder: Path
    entry: Entry
    files: dict[str, list[int]]

    @property
    def nbytes(self) -> int:
        return sum(size for size, _ in stamps_of(self._paths(), self.folder).values())

    @property
    def written(self) -> float:
        return (self.folder / _RECORD).stat().st_mtime

    def _paths(self) -> list[Path]:
        """Whatever a record says, none lies outside the folder."""
        inside = self.folder.resolve()
        paths = (self.folder / name for name in self.files)
        return [path for path in paths if path.parent.resolve().is_relative_to(inside)]

    def remove(self) -> None:
        """Files that somebody else has put there stay, and their folder with them."""
        paths = [*self._paths(), self.folder / _RECORD]
        for path in paths:
            path.unlink(missing_ok=True)
        for folder in sorted({path.parent for path in paths}, reverse=True):
            with suppress(OSError):
                folder.rmdir()


def stored_entries() -> list[Stored]:
    """The newest first."""
    found = []
    for folder in (cache_folder() / "models").glob("*"):
        is_ours = _ENTRY_NAME.fullmatch(folder.name) and not folder.is_symlink()
        if is_ours and not folder.name.startswith(_UNFINISHED) and (record := _record_in(folder)):
            entry = Entry(record["source"], record["revision"], record["settings"])
            found.append(Stored(folder, entry, record["files"]))
    return sorted(found, key=lambda each: -each.written)
