"""Seconds from the start of a `lowbit-llm` command to its first output.

usage: python benchmarks/commands.py HUB_NAME
"""

import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from server import serving

ROUNDS = 3
SCRIPT = str(Path(sys.executable).with_name("lowbit-llm"))
QUESTION = "What is the capital of France?", "--max-new-tokens", "4"


def first_output(*arguments: str) -> float:
    start = time.perf_counter()
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([SCRIPT, *arguments], **streams) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        errors = process.communicate()[1]
    if process.returncode:
        sys.exit(errors.decode(errors="replace"))
    return seconds


def main() -> None:
    name, seconds = sys.argv[1], defaultdict(list)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LOWBIT_CACHE"], saved = f"{folder}/cache", f"{folder}/saved"
        first_output("convert", name, saved)
        first_output("generate", name, *QUESTION)  # keeps the conversion
        with serving(saved) as (http, _):
            commands = {
                "generate, by hub name": ("generate", name, *QUESTION),
                "generate, from a saved folder": ("generate", saved, *QUESTION),
                "generate --url": ("generate", "--url", str(http.base_url), *QUESTION),
                "--help": ("--help",),
                "list": ("list",),
            }
            for _ in range(ROUNDS):
                for label, arguments in commands.items():
                    seconds[label].append(first_output(*arguments))
    for label, found in seconds.items():
        print(f"{label}: {min(found):.2f} ({max(found):.2f})")


if __name__ == "__main__":
    main()
