"""Ranks of few threads beside one process with all of those threads, in turns."""

import argparse
import multiprocessing
import os
import socket
from collections import defaultdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch

import lowbit_llm
from lowbit_llm.generation.timing import time_generate
from lowbit_llm.ranks import rendezvous

ONE, SHARED, SOCKETS = "one process", "ranks, shared memory", "ranks, sockets"


def resident_weights(folder: Path) -> int:
    maps = psutil.Process().memory_maps()
    return sum(each.rss for each in maps if Path(each.path).parent == folder.resolve())


def work(arguments: Any, setting: str, rank: int, listener: Any, parent: Connection) -> None:
    count = 1 if setting == ONE else arguments.ranks
    torch.set_num_threads(arguments.threads * arguments.ranks // count)
    if count > 1:
        os.environ["MASTER_PORT"] = str(listener.getsockname()[1])
        os.environ["LOCAL_WORLD_SIZE"] = str(1 if setting == SOCKETS else count)
        rendezvous.start_default_group(rank, count, None if rank else listener)
    model = lowbit_llm.AutoModelForCausalLM.load_low_bit(arguments.model, tp_plan="auto")
    while True:
        prompt_tokens, new_tokens = parent.recv()
        torch.manual_seed(0)
        figures = time_generate(model, prompt_tokens, new_tokens)
        parent.send(figures | {"resident MB": resident_weights(arguments.model) / 1e6})


def start(arguments: Any, setting: str) -> list[Connection]:
    context, connections = multiprocessing.get_context("fork"), []
    with socket.create_server((rendezvous.LOOPBACK, 0)) as listener:
        for rank in range(1 if setting == ONE else arguments.ranks):
            ours, theirs = context.Pipe()
            given = arguments, setting, rank, listener, theirs
            context.Process(target=work, args=given, daemon=True).start()
            connections.append(ours)
            theirs.close()
    return connections


def run(connections: list[Connection], prompt_tokens: int, new_tokens: int) -> dict[str, float]:
    for connection in connections:
        connection.send((prompt_tokens, new_tokens))
    return [connection.recv() for connection in connections][-1]  # type: ignore[no-any-return]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder that save_low_bit wrote")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="of each rank")
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    workers, found = {}, defaultdict(list)
    for setting in (ONE, SHARED, SOCKETS):
        workers[setting] = start(arguments, setting)
        run(workers[setting], 8, 3)
    for _ in range(arguments.rounds):
        for setting, connections in workers.items():
            for name, value in run(connections, arguments.prompt, arguments.tokens).items():
                found[name, setting].append(value)
    for name in ("decode", "prefill", "resident MB"):
        for setting in workers:
            best, worst = max(found[name, setting]), min(found[name, setting])
            share = best / max(found[name, ONE])
            print(f"{name}, {setting}: {best:.1f} ({worst:.1f}), {share:.0%}")


if __name__ == "__main__":
    main()
