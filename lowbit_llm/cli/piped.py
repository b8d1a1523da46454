"""Text on the standard input."""

import argparse
import errno
import select
import sys

from ..utf8 import require_utf8
from .terminal import note

_PATIENCE_SECONDS = 3.0
_MOST_CHARACTERS = 4_000_000


def _stays_silent() -> bool:
    """A program that starts this one may leave it a pipe that it neither writes to nor closes."""
    try:
        return not select.select([sys.stdin], [], [], _PATIENCE_SECONDS)[0]
    except OSError:  # text in memory, or a pipe on Windows
        return False


def read_piped(wait: bool) -> str:
    """Empty for a terminal. Unless `wait`, also for a pipe that stays silent."""
    if sys.stdin is None or sys.stdin.isatty() or not sys.stdin.readable():
        return ""
    if not wait and _stays_silent():
        note("nothing has come from the pipe, so it is not read. To wait for it, give no prompt")
        return ""
    try:
        text = sys.stdin.read(_MOST_CHARACTERS + 1)
    except OSError as error:
        if error.errno != errno.EBADF:  # nohup leaves an input that cannot be read
            raise
        return ""
    if len(text) > _MOST_CHARACTERS:
        raise ValueError(f"The piped text is over {_MOST_CHARACTERS:,} characters. Send less.")
    return text.rstrip()


def prompt_of(arguments: argparse.Namespace) -> str:
    """The one on the command line, or else the piped text."""
    if arguments.prompt in (None, "-"):
        return require_utf8(read_piped(wait=True), "The piped text")
    return require_utf8(arguments.prompt, "The prompt")


def with_piped_text(arguments: argparse.Namespace, prompt: str) -> str:
    """Call it after loading, so that a slow writer has had that time."""
    piped = "" if arguments.prompt in (None, "-") else read_piped(wait=False)
    return f"{require_utf8(piped, 'The piped text')}\n\n{prompt}" if piped else prompt
