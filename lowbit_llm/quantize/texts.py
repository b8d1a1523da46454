"""Users' text and chats, for calibration and for `verify`."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError

# A file, or documents: each a string or a list of messages.
Texts = str | os.PathLike[str] | Iterable[Any]
Document = str | list[dict[str, Any]]

FEWEST_TOKENS = 64
_LARGEST_FILE_BYTES = 256 << 20
# Only the start of a long document can be used, so only that is tokenized.
_MOST_CHARACTERS_PER_TOKEN = 16
_SHAPES = 'a string, {"text": ...}, {"messages": [...]} or a list of messages'


def _document(entry: Any, place: str) -> Document:
    if isinstance(entry, Mapping):
        entry = entry.get("messages", entry.get("text", [entry] if "role" in entry else None))
    if not isinstance(entry, str | list):
        raise ValueError(f"{place} is not {_SHAPES}.")
    for number, message in enumerate([] if isinstance(entry, str) else entry, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ValueError(f'{place}: message {number} has no "role".')
        if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
            raise ValueError(f'{place}: message {number} has no text as its "content".')
    try:
        json.dumps(entry, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise ValueError(f"{place} holds half of a Unicode character.") from None
    return entry.strip() if isinstance(entry, str) else entry


def _read_file(path: Path) -> Iterator[tuple[str, Any]]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. To pass text itself, put it in a list.")
    if path.stat().st_size > _LARGEST_FILE_BYTES:
        raise ValueError(f"{path} is over {_LARGEST_FILE_BYTES >> 20} MB. A megabyte is plenty.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {number}, is not UTF-8. Save the file as UTF-8.") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text: it holds zero bytes. Save it as UTF-8.")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        yield str(path), text
        return
    # Not splitlines: JSON strings may hold other line separators.
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                yield f"{path}, line {number}", json.loads(line)
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", "nested too deeply")
            raise ValueError(
                f"{path}, line {number}, is not JSON ({problem}). Each line must be {_SHAPES}."
            ) from None


def read_texts(texts: Texts) -> dict[str, Document]:
    """Documents that are not empty, by where they stand."""
    if isinstance(texts, str) and (
        "\n" in texts or len(texts.encode(errors="replace")) > 255 and not os.path.exists(texts)
    ):
        texts = [texts]  # no file has such a name
    if isinstance(texts, str | os.PathLike):
        source, entries = os.fspath(texts), _read_file(Path(texts))
    else:
        source, entries = "The text", ((f"Text {i}", entry) for i, entry in enumerate(texts, 1))
    documents = {place: found for place, entry in entries if (found := _document(entry, place))}
    if not documents:
        raise ValueError(
            f"{source} is empty (line 1). Give at least {FEWEST_TOKENS} tokens of text."
        )
    return documents


def _token_ids(place: str, document: Document, tokenizer: Any, most: int) -> list[int]:
    if isinstance(document, str):
        start = document[: most * _MOST_CHARACTERS_PER_TOKEN]
        return list(tokenizer(text=start, add_special_tokens=False, verbose=False)["input_ids"])
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError(
            f"{place} is a chat, and this model has no chat template. Give plain text."
        )
    try:
        return list(tokenizer.apply_chat_template(document, return_dict=True)["input_ids"])
    except (TemplateError, TypeError) as error:
        raise ValueError(f"{place} does not fit the model's chat template: {error}") from None


def to_windows(
    documents: dict[str, Document], tokenizer: Any, size: int, most: int
) -> list[torch.Tensor]:
    """The first `most` tokens, end to end, in windows of `size`. Only the last may be shorter.

    Each window starts as a text does for this tokenizer, since models treat that token specially.
    """
    marked, bare = (
        tokenizer(text="a", add_special_tokens=flag)["input_ids"] for flag in (True, False)
    )
    prefix = marked[: marked.index(bare[0])] if bare and bare[0] in marked else []
    gap = tokenizer(text="\n\n", add_special_tokens=False)["input_ids"]
    ids: list[int] = []
    for place, document in documents.items():
        new = _token_ids(place, document, tokenizer, most)
        new = new[len(prefix) :] if new[: len(prefix)] == prefix else new
        ids += gap + new if ids and isinstance(document, str) else new
        if len(ids) >= most:
            break
    if len(ids) < FEWEST_TOKENS:
        raise ValueError(
            f"The text is too short: it ends after {len(ids)} tokens, at {place}. "
            f"Give at least {FEWEST_TOKENS}."
        )
    step = size - len(prefix)
    stream = torch.tensor([t for i in range(0, len(ids), step) for t in prefix + ids[i : i + step]])
    return [window for window in stream[:most].split(size) if len(window) > len(prefix) + 1]
