"""Chat in the terminal."""

import argparse
import importlib
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..chat.conversation import Chat
from ..chat.history import Content, text_parts
from ..chat.pictures import read_picture
from ..quantize.texts import require_utf8
from . import loading
from .attachments import split_sources
from .terminal import note, show_progress, write

_HELP = (
    "/image FILE [QUESTION], /retry, /undo, /clear, /save FILE, /quit; Ctrl-C stops a reply; "
    "// sends a leading /"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_model_arguments(parser)
    loading.add_sampling_arguments(parser)
    loading.add_running_arguments(parser)
    parser.add_argument("--resume", metavar="FILE", help="go on with a chat saved by /save")
    parser.add_argument(
        "--drop-old-turns", action="store_true", help="when the window is full, instead of an error"
    )


def _answer(chat: Chat, question: Content) -> None:
    turns = len(chat.stats)
    with suppress(KeyboardInterrupt):
        for piece in chat.stream(question, on_progress=show_progress):
            write(piece)
    print(flush=True)
    if len(chat.stats) > turns:
        note(chat.stats[-1])


class _Attached:
    """The images that go with the next question."""

    def __init__(self, why_no_images: str | None) -> None:
        self.parts: list[dict[str, Any]] = []
        self._why_no_images = why_no_images

    def add(self, argument: str) -> str:
        """Returns the question that follows the paths, if one does."""
        if self._why_no_images:
            raise ValueError(f"The image {argument:.300} is refused: {self._why_no_images}.")
        sources, question = split_sources(argument)
        self.parts += [{"type": "image", "image": read_picture(each)} for each in sources]
        if not question:
            note(f"{len(self.parts)} attached to your next message")
        return question

    def take(self, question: str) -> Content:
        """They are gone even if the question is refused, since one of them may be why."""
        parts, self.parts = self.parts, []
        return parts + text_parts(question) if parts else question


def _obey(chat: Chat, attached: _Attached, line: str) -> None:
    command, *rest = line.split(maxsplit=1)
    argument = "".join(rest)
    if not line.startswith("/") or line.startswith("//"):
        _answer(chat, attached.take(line.removeprefix("/")))
    elif command == "/image" and argument:
        if text := attached.add(argument):
            _answer(chat, attached.take(text))
    elif line == "/retry":
        before, question = chat.history, chat.undo()
        undone = chat.history
        try:
            _answer(chat, question)
        finally:
            if chat.history is undone:  # stopped before any text
                chat.history = before
    elif line == "/undo" and attached.parts:
        attached.parts.pop()
        note("removed the attached image")
    elif line == "/undo":
        removed = chat.undo()
        if not isinstance(removed, str):
            removed = " ".join(part.get("text", "<image>") for part in removed)
        note(f"removed: {removed}")
    elif line == "/clear":
        attached.parts.clear()
        chat.history = [message for message in chat.history if message["role"] == "system"]
        note("cleared")
    elif command == "/save" and argument:
        path = Path(argument).expanduser()
        chat.save(path)
        note(f"saved to {path}")
    else:
        note(_HELP)


def run(arguments: argparse.Namespace) -> None:
    if arguments.resume and arguments.system is not None:
        raise ValueError("A resumed chat keeps its own system message. Remove --system.")
    model, tokenizer = loading.load_generator(arguments)
    try:
        processor, attached = loading.processor_of(model), _Attached(None)
    except ValueError as error:
        processor, attached = tokenizer, _Attached(str(error))
    if not (processor.chat_template or tokenizer.chat_template):
        raise ValueError(f"{arguments.model} has no chat template. Use `lowbit-llm generate`.")
    options = loading.sampling_options(arguments) | loading.drafting_options(arguments, tokenizer)
    if arguments.drop_old_turns:
        options["when_full"] = "drop"
    if arguments.resume:
        chat = Chat.load(arguments.resume, model, processor, **options)
    else:
        chat = Chat(model, processor, system=arguments.system, **options)
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            importlib.import_module("readline")  # line editing that knows wide characters
        note(_HELP)
    while True:
        try:
            line = input("> " if interactive else "").strip()
            if line in ("/quit", "/exit"):
                return
            if line:
                _obey(chat, attached, require_utf8(line, "The message"))
        except EOFError:
            return
        except KeyboardInterrupt:
            print()
            note("/quit or Ctrl-D leaves")
        except BrokenPipeError:
            raise
        except (ValueError, OSError) as error:
            note(f"error: {error}")
