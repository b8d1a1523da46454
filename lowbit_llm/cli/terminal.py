"""Writing a model's text to a terminal."""

import re
import sys

from ..replies.token_stream import PrefillProgress

# Control characters but tab and newline, and the marks that reorder text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Without its first character, an escape sequence is only text."""
    return _CONTROLS.sub("", text)


def write(text: str) -> None:
    print(printable(text), end="", flush=True)


def note(text: object) -> None:
    print(f"[{printable(str(text))}]", file=sys.stderr, flush=True)


def show_progress(progress: PrefillProgress) -> None:
    if sys.stderr.isatty() and progress.is_long:
        line = "" if progress.fraction == 1 else progress
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
