"""Replaces the files of a folder all or nothing, and leaves its other files alone.

New files are written to a hidden folder inside it. Renaming that folder commits the save; its files
then move into place. If the process dies before the rename, the old save is untouched. If it dies
after, the next load or save finishes the move. Models that map the old files keep reading them.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_STAGING_PREFIX = ".lowbit-writing-"
_COMMITTED = ".lowbit-committed"
_OBSOLETE_LIST = ".obsolete"


def _flush(path: Path) -> None:
    if sys.platform == "win32" and path.is_dir():
        return  # it cannot open a folder, and it journals renames
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(folder: Path, name: str) -> None:
    """Never reaches outside the folder, whatever a list in a downloaded one says."""
    path = folder / name
    if path.parent.resolve().is_relative_to(folder.resolve()):
        path.unlink(missing_ok=True)
        if path.parent != folder:
            with suppress(OSError):  # it has other files
                path.parent.rmdir()


def _through_no_link(folder: Path, name: str) -> str:
    """A subfolder that is a link belongs to another model, so only the link is replaced."""
    first = name.partition("/")[0]
    return first if (folder / first).is_symlink() else name


def finish_interrupted_save(folder: Path) -> None:
    committed = folder / _COMMITTED
    if not committed.is_dir():
        return
    obsolete = committed / _OBSOLETE_LIST
    if obsolete.exists():
        for name in obsolete.read_text(encoding="utf-8").splitlines():
            _remove(folder, name)
        obsolete.unlink(missing_ok=True)
    for file in [path for path in committed.rglob("*") if path.is_file()]:
        target = folder / file.relative_to(committed)
        target.parent.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):  # another process is finishing it too
            os.replace(file, target)
    _flush(folder)
    shutil.rmtree(committed, ignore_errors=True)


@contextmanager
def replacing_files(
    folder: Path, superseded: Callable[[Path], Iterable[str]] = lambda staging: ()
) -> Iterator[Path]:
    """Yields where to write. Given that place, `superseded` names old files that must go too."""
    folder.mkdir(parents=True, exist_ok=True)
    finish_interrupted_save(folder)
    staging = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=folder))
    try:
        yield staging
        old = {_through_no_link(folder, name) for name in superseded(staging)}
        obsolete = sorted(name for name in old if not (staging / name).is_file())
        (staging / _OBSOLETE_LIST).write_text("\n".join(obsolete), encoding="utf-8")
        # safetensors ignores the umask, and leaves files that a server's account could not read.
        for path in staging.rglob("*.safetensors"):
            shutil.copymode(staging / _OBSOLETE_LIST, path)
        for path in (*staging.rglob("*"), staging):
            _flush(path)
        staging.rename(folder / _COMMITTED)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    finish_interrupted_save(folder)
