"""`serve --ranks`: starting and ending the other ranks, and what those do."""

import argparse
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from ..ranks import following, rendezvous
from . import loading

_SECONDS_TO_END = 5


def own_rank(arguments: argparse.Namespace) -> int:
    """Not 0 in a process that torchrun or rank 0 has started to follow."""
    if arguments.ranks == 1:
        return 0
    if arguments.no_optimize:
        raise ValueError("--ranks splits fused layers, so it cannot go with --no-optimize.")
    rank, count = rendezvous.rank_and_count()
    if count not in (1, arguments.ranks):
        raise ValueError(f"--ranks is {arguments.ranks}, but torchrun has started {count}.")
    if count == 1 and arguments.ranks > max(8, os.cpu_count() or 1):
        raise ValueError(f"--ranks {arguments.ranks} is more than this machine has CPUs.")
    return rank


def follow(arguments: argparse.Namespace) -> None:
    following.follow(loading.load_model(arguments))


def _end(children: list[subprocess.Popen[bytes]], are_told: bool) -> None:
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.wait(_SECONDS_TO_END * are_told)
        child.kill()
        child.wait()


@contextmanager
def _local_ranks(arguments: argparse.Namespace) -> Iterator[None]:
    count, children, are_told = arguments.ranks, list[subprocess.Popen[bytes]](), False
    torch.set_num_threads(threads := arguments.threads or max(1, torch.get_num_threads() // count))
    command = [sys.executable, "-m", "lowbit_llm", *arguments.argv]
    try:
        with socket.create_server((rendezvous.LOOPBACK, 0)) as listener:
            host, port = listener.getsockname()
            os.environ |= {"MASTER_ADDR": host, "LOCAL_WORLD_SIZE": str(count)}
            shared = {"MASTER_PORT": port, "WORLD_SIZE": count, "OMP_NUM_THREADS": threads}
            for rank in range(1, count):
                env = os.environ | {
                    key: str(each) for key, each in (shared | {"RANK": rank}).items()
                }
                # Ctrl-C must reach only rank 0, whose open replies still need the others.
                options: Any = {"stdin": subprocess.DEVNULL, "start_new_session": True}
                children.append(subprocess.Popen(command, env=env, **options))
            rendezvous.start_default_group(0, count, listener)
        yield
        are_told = True
    finally:
        _end(children, are_told)


@contextmanager
def generator(arguments: argparse.Namespace) -> Iterator[tuple[Any, Any]]:
    """Rank 0's model and tokenizer. The loss of a rank is a SIGTERM, and then an error."""
    with ExitStack() as stack:
        if arguments.ranks > 1:
            # Until the server has its own handler, this one lets the other ranks be ended.
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            if rendezvous.rank_and_count()[1] == 1:
                stack.enter_context(_local_ranks(arguments))
        model, tokenizer = loading.load_generator(arguments)
        if arguments.ranks > 1:
            stack.enter_context(
                following.leading(model, lambda: signal.raise_signal(signal.SIGTERM))
            )
        yield model, tokenizer
