"""From what a user calls a model to a folder, a file or a hub name."""

import difflib
import os
import re
from collections.abc import Iterable
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import RepositoryNotFoundError
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from ..checkpoints.kept import stored_entries

# A vision tower, a later shard or an importance matrix is no model by itself.
_NO_MODEL = re.compile(r".*(mmproj|imatrix|-(?!00001)\d{5}-of-\d{5}\.).*", re.IGNORECASE)


def _model_files(names: Iterable[str]) -> list[str]:
    return sorted(
        n for n in set(names) if n.lower().endswith(".gguf") and not _NO_MODEL.fullmatch(n)
    )


def _of_kind(files: list[str], kind: str, where: str) -> str:
    pattern = rf"(.*[-./_])?{re.escape(kind)}(-00001-of-\d+)?\.gguf"
    if fitting := [file for file in files if re.fullmatch(pattern, file, re.IGNORECASE)]:
        return min(fitting, key=len)
    raise FileNotFoundError(
        f"{where} has no GGUF file of the type {kind}. It has: {', '.join(files) or 'none'}."
    )


def _files_on_hub(repository: str) -> list[str]:
    """Without a connection, those that have been used here."""
    try:
        return _model_files(huggingface_hub.list_repo_files(repository))
    except RepositoryNotFoundError:
        raise FileNotFoundError(
            f"The hub has no repository {repository}. Check the name, or run `hf auth login`."
        ) from None
    except Exception as error:  # the hub's client has its own kinds
        kept = (each.entry for each in stored_entries() if each.entry.source == repository)
        if known := _model_files(str(entry.settings.get("gguf_file")) for entry in kept):
            return known
        raise OSError(
            f"The files of {repository} could not be listed ({error!s:.200}). "
            f"Name one as {repository}/FILE.gguf."
        ) from None


def _no_such_folder(name: str, also: str = "") -> FileNotFoundError:
    parent = Path(name).parent
    siblings = os.listdir(parent) if parent.is_dir() else []
    close = difflib.get_close_matches(Path(name).name, siblings, 1)
    hint = f" Did you mean {parent / close[0]}?" if close else ""
    return FileNotFoundError(f"There is no such folder or file: {name}{also}.{hint}")


def _only_file_in(folder: Path) -> str | None:
    """The GGUF file of a folder that has no other model."""
    has_config = any((folder / name).exists() for name in (CONFIG_NAME, ADAPTER_CONFIG_NAME))
    files = _model_files(os.listdir(folder))
    if has_config and (not files or any(folder.glob("*.safetensors")) or any(folder.glob("*.bin"))):
        return None
    if len(files) > 1:
        raise ValueError(f"{folder} has several GGUF files. Name one of: {', '.join(files)}.")
    return str(folder / files[0]) if files else None


def resolve(name: str) -> str:
    """A GGUF file on the hub comes back as OWNER/REPOSITORY/FILE.gguf."""
    if os.path.exists(name):
        return (os.path.isdir(name) and _only_file_in(Path(name))) or name
    name = re.sub(r"^(https://)?(hf|huggingface)\.co/", "", name)
    place, _, kind = name.rpartition(":") if ":" in name else (name, "", "")
    if kind and os.path.isdir(place):
        return str(Path(place, _of_kind(_model_files(os.listdir(place)), kind, place)))
    if name.startswith(("/", ".", "~")) or "\\" in name:
        raise _no_such_folder(name)
    if kind and "/" not in place:
        raise ValueError(
            f"{name} looks like a name from Ollama's library. Use the name on Hugging Face, "
            "such as HuggingFaceTB/SmolLM2-1.7B-Instruct, or that of a GGUF repository with a "
            "type, as in OWNER/REPOSITORY-GGUF:Q4_K_M. The files that Ollama has downloaded work "
            f"too: `ollama show --modelfile {place}:{kind}` gives the path after FROM."
        )
    if kind:
        return f"{place}/{_of_kind(_files_on_hub(place), kind, place)}"
    if not _is_on_hub(name):
        raise _no_such_folder(name, ", and the hub has no such model that you may read")
    return name


def _is_on_hub(name: str) -> bool:
    """A name is looked up only if a mistyped folder is likely. Otherwise the load will tell."""
    parts = name.split("/")
    if len(parts) > 1 and not os.path.isdir(parts[0]):
        return len(parts) == 2 or name.lower().endswith(".gguf")
    if len(parts) > 2 or name.lower().endswith(".gguf"):
        return False
    if isinstance(huggingface_hub.try_to_load_from_cache(name, CONFIG_NAME), str):
        return True
    try:
        return huggingface_hub.file_exists(name, CONFIG_NAME)
    except Exception:  # an invalid name, or no connection
        return any(each.entry.source == name for each in stored_entries())
