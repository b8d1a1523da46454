"""The `lowbit-llm` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

import torch

from .. import __version__
from ..kernels.threads import thread_count
from . import bench, chat, convert, generate, info, serve, verify
from .terminal import printable

_COMMANDS = {
    "chat": chat,
    "generate": generate,
    "serve": serve,
    "convert": convert,
    "verify": verify,
    "info": info,
    "bench": bench,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lowbit-llm", description="Language models in low bits.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    arguments.argv = sys.argv[1:] if argv is None else argv
    torch.set_num_threads(arguments.threads or thread_count())
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A console that is not UTF-8 cannot show every character that a model writes.
            stream.reconfigure(errors="backslashreplace")
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        with suppress(io.UnsupportedOperation):  # the caller has read from it
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    try:
        return _COMMANDS[arguments.command].run(arguments) or 0
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader has what it wanted. Python would complain once more when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ValueError, TypeError, MemoryError, ImportError, FloatingPointError) as error:
        message = str(error) or ("out of memory" if isinstance(error, MemoryError) else repr(error))
        print(f"lowbit-llm: error: {printable(message)}", file=sys.stderr)
        return 1
