"""Writing a model's text to a terminal."""

import re
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..replies.token_stream import PrefillProgress

# Control characters but tab and newline, and the marks that reorder text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Without its first character, an escape sequence is only text."""
    return _CONTROLS.sub("", text)


def write(text: str) -> None:
    print(printable(text), end="", flush=True)


def write_plainly(piece: str, is_reasoning: bool) -> None:
    """Reasoning that comes apart from the reply stays out of a pipe."""
    print(printable(piece), end="", flush=True, file=sys.stderr if is_reasoning else sys.stdout)


def note(text: object) -> None:
    print(f"[{printable(str(text))}]", file=sys.stderr, flush=True)


def show_progress(progress: "PrefillProgress") -> None:
    if sys.stderr.isatty() and progress.is_long:
        line = "" if progress.fraction == 1 else progress
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
