"""`chat`: a conversation in the terminal."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..utf8 import require_utf8
from .attachments import split_sources
from .chat_settings import parse_setting
from .conversation import Content, Conversation, Show, open_conversation, text_of
from .piped import prompt_of, read_piped, with_piped_text
from .terminal import note, write, write_plainly

_COMMANDS = {
    "/system [TEXT]": "sets the system message, or shows it",
    "/set NAME VALUE": "changes an option, such as temperature",
    "/image FILE [QUESTION]": "attaches an image",
    "/retry": "answers the last message again",
    "/undo": "takes the last message back",
    "/clear": "forgets the conversation",
    "/save FILE": "saves the conversation",
    "/load FILE or MODEL": "goes on with a saved conversation, or with another model",
    "/bye": "leaves, as Ctrl-D does",
}
_NAMES = [usage.split()[0] for usage in _COMMANDS]
_LEAVING = "/bye", "/quit", "/exit"
_KEYS = 'Alt+Enter or Ctrl-J begins a new line, and """ encloses several. Ctrl-C stops a reply.'
_SHOWN_MESSAGES = 4


@contextmanager
def _showing() -> Iterator[Show]:
    if sys.stdout.isatty():
        from .rendering import rendered_reply

        with rendered_reply() as show:
            yield show
        return
    try:
        yield write_plainly
    finally:
        print(flush=True)


class _Session:
    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._attached: list[dict[str, Any]] = []  # images for the next question

    def answer(self, question: Content) -> None:
        with suppress(KeyboardInterrupt), _showing() as show:
            self._conversation.reply(question, show, separates_reasoning=sys.stdout.isatty())
        if summary := self._conversation.summary():
            note(summary)

    def _ask(self, text: str) -> None:
        """The images are gone even if the question is refused, since one of them may be why."""
        parts, self._attached = self._attached, []
        self.answer([*parts, {"type": "text", "text": text}] if parts else text)

    def _take_back(self) -> Content:
        history = self._conversation.history
        starts = [index for index, message in enumerate(history) if message["role"] == "user"]
        if not starts:
            raise ValueError("There is no turn to undo.")
        self._conversation.history = history[: starts[-1]]
        return history[starts[-1]]["content"]  # type: ignore[no-any-return]

    def _retry(self) -> None:
        before, question = self._conversation.history, self._take_back()
        undone = self._conversation.history
        try:
            self.answer(question)
        finally:
            if self._conversation.history is undone:  # stopped before any text
                self._conversation.history = before

    def _undo(self) -> None:
        if self._attached:
            self._attached.pop()
            note("removed the attached image")
        else:
            note(f"removed: {text_of(self._take_back())}")

    def _clear(self) -> None:
        self._attached.clear()
        self._conversation.history = [
            m for m in self._conversation.history if m["role"] == "system"
        ]
        note("cleared")

    def _image(self, argument: str) -> None:
        sources, question = split_sources(argument)
        self._attached += [self._conversation.image_part(source) for source in sources]
        if question:
            self._ask(question)
        else:
            note(f"{len(self._attached)} attached to your next message")

    def _system(self, text: str = "") -> None:
        history = self._conversation.history
        if text:
            others = [message for message in history if message["role"] != "system"]
            history = self._conversation.history = [{"role": "system", "content": text}, *others]
        said = [text_of(message["content"]) for message in history if message["role"] == "system"]
        note(f"system message: {said[0]}" if said else "there is no system message")

    def _set(self, argument: str = "") -> None:
        if argument.startswith("system "):
            self._system(argument.removeprefix("system ").strip())
        else:
            self._conversation.set_options(parse_setting(argument))
            note(f"set {argument}")

    def _save(self, name: str) -> None:
        self._conversation.save(path := Path(name.strip("'\"")).expanduser())
        note(f"saved to {path}")

    def resume(self, path: Path) -> None:
        self._conversation.load_chat(path)
        turns = [each for each in self._conversation.history if each["role"] != "system"]
        note(f"{len(turns)} messages from {path}")
        for message in turns[-_SHOWN_MESSAGES:] if sys.stdout.isatty() else ():
            if message["role"] == "user":
                write(f">>> {text_of(message['content'])}\n")
            else:
                with _showing() as show:
                    show(text_of(message.get("content")), False)

    def _load(self, name: str) -> None:
        path = Path(name := name.strip("'\"")).expanduser()
        if path.is_file() and not _is_gguf(path):
            self.resume(path)
        else:
            self._conversation.load_model(str(path) if name.startswith("~") else name)
            note(f"the conversation goes on with {name}")

    def obey(self, line: str) -> None:
        command, *argument = line.split(maxsplit=1)
        alone: dict[str, Callable[[], None]] = {"/retry": self._retry, "/undo": self._undo}
        alone |= {"/clear": self._clear, "/system": self._system, "/set": self._set}
        with_argument = {"/image": self._image, "/system": self._system, "/set": self._set}
        with_argument |= {"/save": self._save, "/load": self._load}
        if not line.startswith("/") or line.startswith("//"):
            self._ask(line.removeprefix("/"))
        elif action := (with_argument if argument else alone).get(command):
            action(*argument)
        else:
            lines = [f"{usage:24}{effect}" for usage, effect in _COMMANDS.items()]
            print(*lines, f"{'//TEXT':24}sends /TEXT", _KEYS, sep="\n", file=sys.stderr)

    def follow(self, read: Callable[[], str]) -> None:
        """Until `read` raises EOFError."""
        while True:
            try:
                if (line := read().strip()) in _LEAVING:
                    return
                if line:
                    self.obey(require_utf8(line, "The message"))
            except EOFError:
                return
            except KeyboardInterrupt:
                note("/bye or Ctrl-D leaves")
            except BrokenPipeError:
                raise
            except (ValueError, OSError) as error:
                note(f"error: {error}")


def _is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _is_script(lines: list[str]) -> bool:
    """Piped text that begins or ends with a command, or that leaves, is read line by line."""
    ends = [line.split()[0] for line in lines[:1] + lines[-1:]]
    return any(word in _NAMES for word in ends) or any(line.strip() in _LEAVING for line in lines)


def _reader_of(lines: list[str]) -> Callable[[], str]:
    return lambda: lines.pop(0) if lines else "/bye"


def run(arguments: argparse.Namespace) -> None:
    if arguments.resume and arguments.system is not None:
        raise ValueError("A resumed chat keeps its own system message. Remove --system.")
    is_typed, is_interactive = arguments.prompt not in (None, "-"), sys.stdin.isatty()
    session = _Session(open_conversation(arguments))
    if arguments.resume:
        session.resume(Path(arguments.resume).expanduser())
    if is_typed:
        prompt = prompt_of(arguments)
        session.answer(prompt if arguments.lines else with_piped_text(arguments, prompt))
    if is_interactive and sys.stdout.isatty():
        from .line_editor import LineEditor

        note(f"/? lists the commands. {_KEYS}")
        session.follow(LineEditor(_NAMES).read)
    elif is_interactive or arguments.lines:
        session.follow(input)
    elif not is_typed and (text := read_piped(wait=True)):
        lines = [line for line in text.split("\n") if line.strip()]
        if _is_script(lines):
            session.follow(_reader_of(lines))
        else:
            session.answer(require_utf8(text, "The piped text"))
