"""Folders of sentence-transformers, which list a model's pooling and further modules."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from .origin import find_file

_MODULES, _SETTINGS = "modules.json", "config_sentence_transformers.json"


def optional_file(source: str, name: str) -> str | None:
    """Without a connection, a file that is not in the hub's cache counts as missing."""
    with suppress(OSError):
        return find_file(source, name, {})
    return None


def read_json(source: str, name: str) -> Any:
    """None if the folder or hub repository has no such file."""
    if (path := optional_file(source, name)) is None:
        return None
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise OSError(f"{path} is not valid JSON ({error}). Download or save it again.") from None


def module_folders(source: str) -> list[str] | None:
    """Where each module's files are, or None if this is no such folder."""
    modules = read_json(source, _MODULES)
    try:
        folders = modules and [str(module["path"]) for module in modules]
    except (KeyError, TypeError):
        raise OSError(f"The {_MODULES} of {source} lists no modules. Download it again.") from None
    if any(Path(each).anchor or ".." in Path(each).parts for each in folders or ()):
        raise OSError(f"The {_MODULES} of {source} names a path outside it. Download it again.")
    return folders or None


def pipeline_class(source: str) -> str:
    return str((read_json(source, _SETTINGS) or {}).get("model_type", "SentenceTransformer"))


def copy_pipeline(source: str, destination: Path) -> None:
    """Copies all that is not the transformer's, if the source has any."""
    if Path(source).is_file() or source.lower().endswith(".gguf"):
        return
    if (folders := module_folders(source)) is None:
        return
    patterns = [_MODULES, _SETTINGS, "sentence_*_config.json", *(f"{f}/*" for f in folders if f)]
    if not (root := Path(source)).is_dir():
        root = Path(snapshot_download(source, allow_patterns=patterns))
    for file in (each for pattern in patterns for each in root.glob(pattern) if each.is_file()):
        target = destination / file.relative_to(root)
        if target.resolve() != file.resolve():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
