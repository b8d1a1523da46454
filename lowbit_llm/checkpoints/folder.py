"""The files that make a folder a model, and whether transformers will read them as meant."""

import codecs
import json
import os
import re
from pathlib import Path

from huggingface_hub.utils import HFValidationError, validate_repo_id
from transformers.utils import ADAPTER_CONFIG_NAME, CHAT_TEMPLATE_DIR, CONFIG_NAME

MTP_FOLDER = "mtp"
SUBFOLDERS = (CHAT_TEMPLATE_DIR, MTP_FOLDER)

# These match whole paths within the folder.
CONFIG_FILES = re.compile(r"(generation_|adapter_)?config\.json|.*model.*\.index\.json")
TOKENIZER_FILES = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|tekken)\.json"
    rf"|chat_template\.jinja|{CHAT_TEMPLATE_DIR}/.+\.jinja"
)
VOCABULARY_FILES = re.compile(
    r"vocab\.(json|txt)|merges\.txt|bpe\.codes|normalizer\.json|(source|target)\.spm|.+\.tiktoken"
    r"|(tokenizer|tiktoken|spiece|spm|spm_char|sentencepiece|sentencepiece\.bpe)\.model"
)
PROCESSOR_FILES = re.compile(
    r"((video_)?preprocessor_config|processor_config|audio_tokenizer_config|chat_template)\.json"
)

# A tokenizer's JSON has tens of megabytes, and its own reader reports what is wrong with it.
_CHECKED_BYTES = 1 << 20


def files_in(folder: Path, *patterns: re.Pattern[str]) -> list[str]:
    """The paths within `folder` that match any of the patterns."""
    names = [
        f"{prefix}{name}"
        for prefix in ("", *(f"{subfolder}/" for subfolder in SUBFOLDERS))
        if (folder / prefix).is_dir()
        for name in os.listdir(folder / prefix)
    ]
    matching = [name for name in names if any(pattern.fullmatch(name) for pattern in patterns)]
    return sorted(name for name in matching if (folder / name).is_file())


def _problem_with(file: Path) -> str | None:
    with file.open("rb") as opened:
        start = opened.read(_CHECKED_BYTES)
    if start.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return (
            "starts with a byte order mark (BOM), which transformers misreads. "
            "Save it as UTF-8 without a BOM"
        )
    try:
        if len(start) < _CHECKED_BYTES:
            (json.loads if file.suffix == ".json" else str)(start.decode())
    except UnicodeDecodeError:
        return "is not UTF-8. Save it as UTF-8 without a BOM"
    except (ValueError, RecursionError) as error:
        return f"is not valid JSON ({error}). Correct it, or download or save the model again"
    return None


def misread_files(folder: Path) -> list[str]:
    """A message for each file of settings that transformers would skip, misread or fail on."""
    names = files_in(folder, CONFIG_FILES, TOKENIZER_FILES, PROCESSOR_FILES)
    return [f"{folder / n} {problem}." for n in names if (problem := _problem_with(folder / n))]


def check_source(source: str | os.PathLike[str], subfolder: str | None = None) -> None:
    """Raises if a path names nothing, or if a folder's settings would be misread.

    transformers takes a missing folder for a hub name, skips a generation config that it cannot
    parse, and puts a template's byte order mark into every prompt.
    """
    folder = Path(source, subfolder or "")
    if not os.path.exists(source):
        try:
            validate_repo_id(os.fspath(source))
        except HFValidationError:
            raise FileNotFoundError(
                f"There is no such folder or file: {source}. Nor is that a hub name (OWNER/MODEL)."
            ) from None
    elif os.path.isdir(source) and not folder.is_dir():
        raise FileNotFoundError(f"There is no folder {folder}.")
    if problems := misread_files(folder):
        raise OSError(problems[0])


def require_config(folder: Path) -> None:
    """transformers would blame the contents of a config that is not there."""
    if folder.is_dir() and not any(
        (folder / name).exists() for name in (CONFIG_NAME, ADAPTER_CONFIG_NAME)
    ):
        inside = sorted([*folder.glob("*.gguf"), *(f.parent for f in folder.glob("*/config.json"))])
        remedy = f"Did you mean {inside[0]}?" if inside else "Name the folder that has the model."
        raise ValueError(f"{folder} has no {CONFIG_NAME}. {remedy}")
