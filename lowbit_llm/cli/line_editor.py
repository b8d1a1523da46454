"""Reads a message from the keyboard: of several lines, with the history of earlier runs."""

from collections.abc import Iterable
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings

from ..checkpoints.kept import cache_folder
from .terminal import note

_QUOTES = '"""'


def _history() -> History:
    file = cache_folder() / "chat_history"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(mode=0o600)
    except OSError as error:
        note(f"what you type is not kept for later runs: {error}")
        return InMemoryHistory()
    return FileHistory(file)


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send_unless_quoted(event: Any) -> None:
        if event.current_buffer.text.count(_QUOTES) == 1 and _is_quoted(event.current_buffer.text):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    @keys.add("c-j")
    def new_line(event: Any) -> None:
        event.current_buffer.insert_text("\n")

    return keys


def _is_quoted(text: str) -> bool:
    return text.removeprefix("/system").lstrip().startswith(_QUOTES)


class LineEditor:
    def __init__(self, commands: Iterable[str]) -> None:
        self._session: PromptSession[str] = PromptSession(
            history=_history(),
            key_bindings=_keys(),
            completer=WordCompleter(list(commands), sentence=True),
            complete_while_typing=False,
            multiline=True,
            prompt_continuation="... ",
        )

    def read(self) -> str:
        """Raises EOFError for Ctrl-D, and KeyboardInterrupt for Ctrl-C."""
        text = self._session.prompt(">>> ").strip()
        if _is_quoted(text) and text.count(_QUOTES) >= 2 and text.endswith(_QUOTES):
            return text.replace(_QUOTES, "", 1).removesuffix(_QUOTES).strip()
        return text
