"""Users' text and chats, for calibration and for `verify`."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError

from ..utf8 import require_utf8

# A file, or documents: each a string or a list of messages.
Texts = str | os.PathLike[str] | Iterable[Any]
Document = str | list[dict[str, Any]]

FEWEST_TOKENS = 64
_LARGEST_FILE_BYTES = 256 << 20
# Each has a token or more, so later ones are never used. A stream of them may have no end.
_MOST_DOCUMENTS = 1 << 20
# Only the start of a long document can be used, so only that is tokenized.
_MOST_CHARACTERS_PER_TOKEN, _FEWEST_CHARACTERS = 16, 1 << 15
# Files that were joined end to end keep their byte order marks.
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")
_SHAPES = 'a string, {"text": ...}, {"messages": [...]} or a list of messages'


def _document(entry: Any, place: str) -> Document:
    if isinstance(entry, Mapping):
        # A table's export gives every row every column, with null where it has no value.
        forms = entry.get("messages"), entry.get("text"), [entry] if "role" in entry else None
        entry = next((form for form in forms if form is not None), None)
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


def _read_text(path: Path) -> str:
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}. To pass text itself, put it in a list.")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name one file of text or JSON.")
    too_large = ValueError(f"{path} is over {_LARGEST_FILE_BYTES >> 20} MB. A megabyte is plenty.")
    if path.stat().st_size > _LARGEST_FILE_BYTES:
        raise too_large
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        text = file.read(_LARGEST_FILE_BYTES + 1)  # a pipe has no size
    if len(text) > _LARGEST_FILE_BYTES:
        raise too_large
    return require_utf8(text, str(path))


def _json_values(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """One after another, with their places. A value may take one line or many."""
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while True:
        before, start = start, _BETWEEN_VALUES.match(text, end).end()  # type: ignore[union-attr]
        if start == len(text):
            return
        breaks = text.count("\n", before, start)
        line += breaks
        place = f"{path}, line {line}" + ("" if breaks or not end else f", character {start + 1}")
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            problem = "nested too deeply" if isinstance(error, RecursionError) else error
            raise ValueError(
                f"{place}, is not JSON ({problem}). Each document must be {_SHAPES}."
            ) from None
        yield place, value


def _is_chat(entries: list[Any]) -> bool:
    return any(isinstance(e, Mapping) and e.keys() & {"role", "content"} for e in entries)


def _read_file(path: Path) -> Iterator[tuple[str, Any]]:
    text = _read_text(path)
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        yield str(path), text
        return
    for place, value in _json_values(text, path):
        if isinstance(value, list) and not _is_chat(value):
            yield from ((f"{place}, item {i}", item) for i, item in enumerate(value, 1))
        else:
            yield place, value


def read_texts(texts: Texts) -> dict[str, Document]:
    """Documents that are not empty, by where they stand."""
    if isinstance(texts, str) and (
        "\n" in texts or len(texts.encode(errors="replace")) > 255 and not os.path.exists(texts)
    ):
        texts = [texts]  # no file has such a name
    elif isinstance(texts, Mapping) and texts.keys() & {"messages", "text", "role"}:
        texts = [texts]
    elif isinstance(texts, Mapping):
        raise ValueError(f"The text is not a file, a list of documents, or {_SHAPES}.")
    if isinstance(texts, str | os.PathLike):
        source, entries = os.fspath(texts), _read_file(Path(texts))
    else:
        source, entries = "The text", ((f"Text {i}", entry) for i, entry in enumerate(texts, 1))
    entries = islice(entries, _MOST_DOCUMENTS)
    documents = {place: found for place, entry in entries if (found := _document(entry, place))}
    if not documents:
        raise ValueError(
            f"{source} is empty (line 1). Give at least {FEWEST_TOKENS} tokens of text."
        )
    return documents


def _start_of_chat(messages: list[dict[str, Any]], characters: int) -> list[dict[str, Any]]:
    start = []
    for message in messages:
        content = message.get("content")
        start.append(
            {**message, "content": content[:characters]} if isinstance(content, str) else message
        )
        characters -= len(str(content)) + 1
        if characters <= 0 and message["role"] != "system":
            break
        characters = max(characters, 1)
    return start


def _token_ids(place: str, document: Document, tokenizer: Any, most: int) -> list[int]:
    characters = max(most * _MOST_CHARACTERS_PER_TOKEN, _FEWEST_CHARACTERS)
    if isinstance(document, str):
        start = document[:characters]
        return list(tokenizer(text=start, add_special_tokens=False, verbose=False)["input_ids"])
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError(
            f"{place} is a chat, and this model has no chat template. Give plain text."
        )
    try:
        messages = _start_of_chat(document, characters)
        options = {"return_dict": True, "tokenizer_kwargs": {"verbose": False}}
        return list(tokenizer.apply_chat_template(messages, **options)["input_ids"])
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
