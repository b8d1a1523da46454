"""The `lowbit-llm` command. A command's module is imported only when it runs."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from ..loading.gc_pause import gc_paused
from .arguments import parse
from .terminal import printable

_WITHOUT_TORCH = {"list": "kept", "rm": "kept"}


def _import_torch(threads: int | None) -> None:
    from unittest import mock

    with gc_paused():
        import torch
        import transformers.utils

        # Only the losses of object detectors need scipy, which takes a tenth of the start.
        with mock.patch.object(transformers.utils, "is_scipy_available", lambda: False):
            import transformers.modeling_utils

        from .. import registration  # noqa: F401
        from ..kernels.threads import thread_count
    torch.set_num_threads(threads or thread_count())


def _run(arguments: argparse.Namespace) -> int:
    if arguments.command not in _WITHOUT_TORCH and not vars(arguments).get("url"):
        _import_torch(vars(arguments).get("threads"))
    name = _WITHOUT_TORCH.get(arguments.command, arguments.command)
    return importlib.import_module(f".{name}", __name__).run(arguments) or 0


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A console that is not UTF-8 cannot show every character that a model writes.
            stream.reconfigure(errors="backslashreplace")
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        with suppress(io.UnsupportedOperation):  # the caller has read from it
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    try:
        return _run(arguments)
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
