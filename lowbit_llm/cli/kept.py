"""`list` and `rm`."""

import argparse
import time
from pathlib import Path

from ..checkpoints.kept import Stored, cache_folder, stored_entries
from .terminal import note, write


def _name(stored: Stored) -> str:
    file = stored.entry.settings.get("gguf_file")
    is_on_hub = file and not Path(stored.entry.source).is_absolute()
    return f"{stored.entry.source}/{file}" if is_on_hub else stored.entry.source


def _list(entries: list[Stored]) -> None:
    rows = [("MODEL", "ID", "FORMAT", "SIZE", "CONVERTED")]
    for each in entries:
        format = str(each.entry.settings.get("load_in_low_bit") or "as stored")
        day = time.strftime("%Y-%m-%d", time.localtime(each.written))
        rows.append(
            (_name(each), each.folder.name[-12:], format, f"{each.nbytes / 1e6:,.0f} MB", day)
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        write("   ".join(map(str.ljust, row, widths)).rstrip() + "\n")
    note(f"{sum(each.nbytes for each in entries) / 1e9:.1f} GB in {cache_folder() / 'models'}")


def _matching(entries: list[Stored], name: str) -> list[Stored]:
    repository, _, kind = name.rpartition(":")
    spellings = {name, str(Path(name).expanduser().resolve())}
    found = [
        each
        for each in entries
        if spellings & {_name(each), each.entry.source, each.folder.name[-12:], str(each.folder)}
        or (each.entry.source == repository and kind.lower() in _name(each).lower())
    ]
    if not found:
        raise ValueError(f"No conversion of {name} is kept. `lowbit-llm list` shows them.")
    return found


def run(arguments: argparse.Namespace) -> None:
    entries = stored_entries()
    if arguments.command == "list":
        _list(entries)
        return
    if arguments.all == bool(arguments.names):
        raise ValueError("Name the models to remove, or give --all.")
    named = [each for name in arguments.names for each in _matching(entries, name)]
    for each in entries:
        if arguments.all or each in named:
            size = each.nbytes
            each.remove()
            write(f"Removed {_name(each)} ({size / 1e6:,.0f} MB)\n")
