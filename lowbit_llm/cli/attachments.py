"""The argument of /image: paths as people type them, or as a terminal writes a dragged file."""

import os
import re
import shlex
from contextlib import suppress
from urllib.parse import urlsplit
from urllib.request import url2pathname

_LONGEST_PATH = 4096


def _file_meant(text: str) -> str | None:
    """`text` may be bare, quoted, escaped as for a shell, or a file: URL."""
    spellings = [text, text.removeprefix("& ").strip("'\"“”‘’")]  # PowerShell puts "& " first
    with suppress(ValueError):  # unless it is one word to a shell
        [word] = shlex.split(text)
        spellings.append(word)
    for path in spellings:
        if path.startswith("file://"):
            path = url2pathname(urlsplit(path).path)
        if os.path.isfile(path := os.path.expanduser(path)):
            return path
    return None


def _first_source(text: str) -> tuple[str, str] | None:
    """The URL or the longest path with which `text` begins, and the rest."""
    if url := re.match(r"""(['"]?)((?:https?://|data:image/)\S+)\1(?!\S)""", text):
        return url[2], text[url.end() :]
    for word in reversed(list(re.finditer(r"\S+", text[:_LONGEST_PATH]))):
        if path := _file_meant(text[: word.end()]):
            return path, text[word.end() :]
    return None


def split_sources(text: str) -> tuple[list[str], str]:
    """The files and URLs at the start of `text`, and the question after them."""
    sources = []
    while found := _first_source(text := text.strip()):
        source, text = found
        sources.append(source)
    if not sources:
        raise ValueError(f"There is no file {text:.300}. Type /image and a path, or drag one in.")
    return sources, text
